use coppice_image::{Checkout, Download, DownloadKind};

use super::*;

fn download(arguments: &str) -> Download {
    let plan = plan(&format!("FROM a\nARG V=1\nADD {arguments} /to"));
    plan.steps.last().unwrap().download().unwrap().clone()
}

#[test]
fn a_file_is_named_by_its_urls_path() {
    for (url, name) in [
        ("https://example.test/v$V/a%20b.tgz?signature=x/y#z", "a b.tgz"),
        ("http://example.test/dir/", "dir"),
        ("http://example.test/a%2f..", "__unnamed__"),
        ("https://example.test", "__unnamed__"),
    ] {
        assert_eq!(download(url).kind, DownloadKind::File { name: name.into(), unpacks: false });
    }
    let recipe = Recipe::dockerfile(b"FROM a\nADD https://example.test/a /", BTreeMap::new(), None);
    assert!(!recipe.unwrap().reads_the_context());
}

#[test]
fn a_repository_is_known_by_its_url() {
    let url = "https://example.test/a.git";
    for (options, reference, subdir, keeps_git_dir) in [
        ("", "HEAD", "", false),
        ("#v$V:../docs/", "v1", "docs", false),
        ("?tag=v2&subdir=x&keep-git-dir", "refs/tags/v2", "x", true),
    ] {
        let (reference, subdir) = (reference.into(), subdir.into());
        let kind =
            DownloadKind::Git(Checkout { reference, subdir, keeps_git_dir, has_submodules: true });
        let expected = Download { url: url.into(), checksum: None, kind };
        assert_eq!(download(&format!("{url}{options}")), expected);
    }
    let commit = "ab".repeat(20);
    assert_eq!(download(&format!("{url}#{commit}")).checksum, Some(commit));
}

#[test]
fn a_key_follows_the_checksum_or_else_what_was_fetched() {
    let key = |arguments: &str, version: &str| {
        let text = format!("FROM a\nADD {arguments} /to");
        let mut recipe = Recipe::dockerfile(text.as_bytes(), BTreeMap::new(), None).unwrap();
        recipe.set_version(download(arguments), version.into());
        plan_recipe(&recipe, &Context::EMPTY).unwrap().result
    };
    let url = "https://example.test/a";
    assert_eq!(key(url, "1"), key(&format!("{url}?signature=2"), "1"));
    assert_ne!(key(url, "1"), key(url, "2"));
    let pinned = format!("--checksum={} {url}", Digest::of(b"1"));
    assert_eq!(key(&pinned, "1"), key(&pinned, "2"));
}

#[test]
fn what_was_fetched_must_match_its_checksum() {
    let (fetched, digest) = (context(&["a=1"]), Digest::of(b"1"));
    let file = download(&format!("--checksum={digest} https://example.test/a"));
    assert_eq!(file.verify(&fetched, "").unwrap(), digest.as_str());
    assert_fails(file.verify(&context(&["a=2"]), ""), &format!("not {digest}"));

    let (commit, tag) = ("ab".repeat(20), "cd".repeat(20));
    let verify = |start: &str| {
        let repository = download(&format!("--checksum={start} git://example.test/a"));
        repository.verify(&fetched, &format!("{commit}\n{tag}\n"))
    };
    assert!(verify("abab").unwrap() == commit && verify("cdcd").unwrap() == commit);
    assert_fails(verify("ef"), &format!("its commit is {commit}, not ef"));
}

#[test]
fn a_fetched_tar_is_unpacked_only_on_request() {
    let files = dir(&[]);
    std::fs::write(files.path().join("a"), packed(dir(&["x=1"]).path(), "")).unwrap();
    let fetched = context_of(files.path());
    let select = |arguments: &str| {
        let (files, to) = download(arguments).select(&fetched, Placement::default()).unwrap();
        (files, to.is_folder)
    };
    assert_eq!(select("http://example.test/a"), (Files::Context(vec!["a".into()]), false));
    assert_eq!(select("--unpack http://example.test/a"), (Files::Archive("a".into()), true));
    let local = plan_in("FROM a\nADD --unpack=false a /", &fetched).unwrap();
    assert_eq!(copies(&local)[0].0, &Files::Context(vec!["a".into()]));
}

#[test]
fn a_title_or_an_error_shows_no_password_or_signature() {
    let url = "https://me:ses@me@example.test/a@1?signature=sesame";
    let title = |text: String| plan(&text).steps.pop().unwrap().title;
    assert_eq!(title(format!("FROM a\nADD {url} /")), "ADD https://example.test/a@1?… /");
    let inherited = title(format!("FROM a AS b\nONBUILD ADD {url} /\nFROM b"));
    assert_eq!(inherited, "ONBUILD ADD https://example.test/a@1?… /");
    let refused = plan_in(&format!("FROM a AS b\nONBUILD ADD {url}\nFROM b"), &Context::EMPTY);
    assert_fails(refused, "`ONBUILD ADD https://example.test/a@1?…`: ADD needs a source");
}
