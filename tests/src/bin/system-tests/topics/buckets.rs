//! A customer's own bucket as a volume. Its S3 server is on the isolated network.

use anyhow::Result;
use coppice_client::{
    Code, Source,
    api::{CreateVolume, SetSecret, VolumeBucket, VolumeMount},
};
use coppice_tests::{
    S3Server,
    internet::{OPENED, PRIVATE},
};

use crate::{
    egress::{A, B},
    fixtures::{assert_mentions, assert_refused},
    test_env::TestEnv,
};

cases! {
    a_sandbox_uses_a_bucket_that_it_cannot_reach_itself.isolated().qemu_only(),
}

async fn a_sandbox_uses_a_bucket_that_it_cannot_reach_itself(t: &TestEnv) -> Result<()> {
    let (api, s3) = (t.api(), S3Server::start_at(OPENED).await?);
    t.internet().point(A, OPENED);
    t.internet().point(B, PRIVATE);
    let (id, key) = s3.credentials();
    api.set_secret("S3", &SetSecret::new(format!("{id}:{key}"), [A, B])).await?;
    let create = async |host: &str| {
        let endpoint = format!("http://{host}:{}", s3.address().port());
        let bucket = VolumeBucket::new(format!("s3://{}/team", s3.bucket()));
        api.create_volume(&CreateVolume::new("own").bucket(bucket.endpoint(endpoint).secret("S3")))
            .await
    };
    assert_mentions(&assert_refused(create(B).await, Code::InvalidRequest).message, "is private");
    let other = create(&OPENED.to_string()).await;
    assert_mentions(&assert_refused(other, Code::InvalidRequest).message, "may not go to");
    let volume = create(A).await?.id;
    api.write_file(Source::volume(&volume), "/in/data", "input").await?;

    // The sandbox has no network policy, so it reaches nothing.
    let guest = t.create(&t.small().volume(VolumeMount::new(&volume, "/data"))).await?;
    let copy =
        "cd /data; mkdir out; cat in/data > out/new; mv out/new out/copy; sync out/copy; ls -R";
    assert_eq!(guest.sh(copy).await?, ".:\nin\nout\n\n./in:\ndata\n\n./out:\ncopy");
    let stored = async |path| api.read_file(Source::volume(&volume), path).await?.bytes().await;
    assert_eq!(stored("/out/copy").await?, b"input");

    let script = "cd /data/out; exec 3>>copy; printf ' one' >&3; touch /tmp/open; \
                  until [ -e /tmp/go ]; do sleep 0.1; done; printf ' two' >&3; sync copy";
    let appender = guest.start(script).await?;
    guest.until("test -e /tmp/open").await?;
    guest.suspend().await?;
    guest.resume().await?;
    guest.sh("touch /tmp/go").await?;
    guest.finish(&appender).await?;
    assert_eq!(stored("/out/copy").await?, b"input one two");

    api.delete_secret("S3").await?;
    guest.until("cat /data/in/data 2>&1 | grep -q 'Permission denied'").await?;
    api.delete_sandbox(guest.id()).await?;
    Ok(api.delete_volume(&volume).await?)
}
