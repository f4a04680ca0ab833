//! Templates, whichever node built them and whichever dies meanwhile.

use anyhow::{Context, Result};
use coppice_client::{
    BuildEvent,
    api::{BuildState, BuildTemplate, ChangeWorker},
};
use coppice_mesh::Role;
use futures::TryStreamExt;

use super::{T, retry_request};
use crate::{
    fixtures::{MIB, random_bytes},
    fleet_env::small,
    test_env::MEMORY_MIB,
};

cases! {
    on Fleet:
    a_build_goes_on_from_its_last_step_and_any_worker_starts_the_result.full(),
}

const DOCKERFILE: &str = "FROM template://base
COPY large /
RUN echo under way; sleep $WAIT
";

async fn a_build_goes_on_from_its_last_step_and_any_worker_starts_the_result(t: &T) -> Result<()> {
    let (api, large, mut tar) = (t.api(), random_bytes(64 * MIB), tar::Builder::new(Vec::new()));
    let mut header = tar::Header::new_gnu();
    header.set_size(large.len() as u64);
    header.set_mode(0o644);
    tar.append_data(&mut header, "large", &*large)?;
    api.put_build_file("context", tar.into_inner()?).await?;
    let request = |wait| {
        let dockerfile = DOCKERFILE.replace("$WAIT", wait);
        BuildTemplate::default().dockerfile(dockerfile).context("context").memory_mib(MEMORY_MIB)
    };
    let workers: Vec<_> = t.all(Role::Worker).collect();
    api.cordon(&workers[1].name, &ChangeWorker::default()).await?;

    let mut events = api.follow_build(&api.start_build("app", &request("999")).await?.id).await?;
    let end = loop {
        match events.try_next().await?.context("the events have no end")? {
            BuildEvent::Line(line) if line.text == "under way" => t.leader().await?.kill().await?,
            BuildEvent::End(build) => break build,
            _ => {}
        }
    };
    assert_eq!(end.error.context("it did not fail")?.code, "unavailable");

    let (keyed, request) = (api.idempotent("again"), request("0"));
    let id = retry_request(|| keyed.start_build("app", &request)).await?.id;
    assert_eq!(api.wait_for_build(&id).await?.state, BuildState::Ready);
    let log = api.build_log(&id).await?;
    assert!(log.iter().any(|line| line.text.ends_with("COPY large / (cached)")), "{log:?}");

    api.uncordon(&workers[1].name, &ChangeWorker::default()).await?;
    api.cordon(&workers[0].name, &ChangeWorker::default()).await?;
    let cached = async || {
        let folder = workers[1].data_dir().join("worker/chunks");
        // A worker that has had no VM has yet to make it.
        std::fs::create_dir_all(&folder)?;
        let output = tokio::process::Command::new("du").arg("-sB1").arg(folder).output().await?;
        let size = String::from_utf8(output.stdout)?;
        anyhow::Ok(size.split('\t').next().unwrap_or_default().parse::<usize>()?)
    };
    let before = cached().await?;
    let guest = t.create(&small().template("app")).await?;
    assert_eq!(guest.record().await?.worker.as_ref(), Some(&workers[1].name));
    assert_eq!(guest.sh("stat -c %s /large").await?, large.len().to_string());
    assert!(cached().await? - before < large.len(), "the whole template was fetched");
    assert!(guest.read("/large").await? == large);
    Ok(api.delete_template("app").await?)
}
