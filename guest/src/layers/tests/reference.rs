//! The same layers, unpacked by buildah.

use std::process::Command;

use super::*;

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Returns the fields of the blob's descriptor, and its digest.
fn store(layout: &Path, kind: &str, bytes: &[u8]) -> (String, String) {
    let path = layout.join("new");
    fs::write(&path, bytes).unwrap();
    let hash = run(Command::new("sha256sum").arg(&path))[..64].to_owned();
    fs::rename(path, layout.join("blobs/sha256").join(&hash)).unwrap();
    let (digest, size) = (format!(r#""sha256:{hash}""#), bytes.len());
    let kind = format!("application/vnd.oci.image.{kind}");
    (format!(r#"{{"mediaType":"{kind}","digest":{digest},"size":{size}}}"#), digest)
}

fn write_layout(layout: &Path, layers: &[Vec<u8>]) {
    fs::create_dir_all(layout.join("blobs/sha256")).unwrap();
    let (layers, digests): (Vec<_>, Vec<_>) =
        layers.iter().map(|layer| store(layout, "layer.v1.tar", layer)).unzip();
    let rootfs = format!(r#"{{"type":"layers","diff_ids":[{}]}}"#, digests.join(","));
    let config = format!(r#"{{"os":"linux","architecture":"amd64","rootfs":{rootfs}}}"#);
    let (config, layers) = (store(layout, "config.v1+json", config.as_bytes()).0, layers.join(","));
    let manifest = format!(r#"{{"schemaVersion":2,"config":{config},"layers":[{layers}]}}"#);
    let manifest = store(layout, "manifest.v1+json", manifest.as_bytes()).0;
    let index = format!(r#"{{"schemaVersion":2,"manifests":[{manifest}]}}"#);
    fs::write(layout.join("index.json"), index).unwrap();
    fs::write(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
}

#[test]
fn the_tree_is_the_one_that_a_container_sees() {
    let layers = [
        tar(&["a/", "a/x=1", "b=2", "c->t", "d=3", "twin=>d", "t/", "t/keep=4", "lib->/t"]),
        tar(&["o/", "o/old=5", "o/sub/", "o/sub/old=6", "w/", "w/gone/", "w/gone/f=7", "w/f=8"]),
        tar(&["a=file", "b/", "c/", "d=changed", "t/", "lib/through=9", "late=>twin"]),
        tar(&["o/", "o/sub/", "o/sub/new=10", "o/.wh..wh..opq", "o/new=11", "w/", "w/.wh.gone"]),
        tar_of_every_kind(),
    ];
    let fixture = Fixture::new();
    layers.iter().for_each(|tar| layer::apply(&fixture.root, &tar[..]).unwrap());

    let scratch = tempfile::tempdir().unwrap();
    write_layout(&scratch.path().join("layout"), &layers);
    let buildah = |arguments: &[&str]| {
        let mut command = Command::new("buildah");
        command.arg("--root").arg(scratch.path().join("store"));
        command.arg("--runroot").arg(scratch.path().join("run"));
        run(command.current_dir(&scratch).arg("--storage-driver=vfs").args(arguments))
    };
    let container = buildah(&["from", "--quiet", "oci:layout"]);
    let (ours, theirs) =
        (inspect(&fixture.path), inspect(buildah(&["mount", &container]).as_ref()));
    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
    assert_eq!(ours.len(), theirs.len());
}
