//! Build files: the tar archives that tenants upload, which the leader streams to the store.

use std::sync::Arc;

use coppice_proto::{
    Call, Code, Result,
    cluster::{BuildFile, BuildFilePart, Empty, build_file_part::Part},
};
use coppice_storage::ImageRef;
use tonic::Streaming;

use super::request;
use crate::{
    leader::{context::Context, proposer::Proposer, uploads::RegisteredUpload, validate::invalid},
    ledger::Ledger,
    storage::store_error,
    stored::{Artifact, Command, add_output, artifact::Kind},
};

const FILE_BYTES: u64 = 32 << 30;

pub fn find(ledger: &Ledger, tenant: &str, name: &str) -> Result<BuildFile> {
    request::file_name(name)?;
    let artifact = ledger.artifact(tenant, Kind::File, name).ok_or_else(|| {
        Code::NotFound.because(format!("there is no build file {name}; upload it first"))
    })?;
    let bytes = ImageRef::from_bytes(&artifact.image).map_err(store_error)?.len();
    Ok(BuildFile { name: artifact.name, bytes, expires_unix_ms: artifact.expires_ms })
}

pub struct BuildFiles {
    cx: Arc<Context>,
    proposer: Arc<Proposer>,
}

impl BuildFiles {
    pub fn new(cx: &Arc<Context>, proposer: &Arc<Proposer>) -> Self {
        Self { cx: cx.clone(), proposer: proposer.clone() }
    }

    pub async fn build_file(&self, call: &Call, name: &str) -> Result<BuildFile> {
        self.cx.replica.read(|ledger| find(ledger, &call.tenant, name)).await?
    }

    pub async fn put_build_file(
        &self,
        call: &Call,
        mut parts: Streaming<BuildFilePart>,
    ) -> Result<BuildFile> {
        let mut next = async || Result::<_>::Ok(parts.message().await?.and_then(|it| it.part));
        let Some(Part::Name(name)) = next().await? else {
            return Err(invalid("a build file must begin with its name".into()));
        };
        request::file_name(&name)?;
        let registration = RegisteredUpload::open(&self.cx, &call.tenant, None).await?;
        let upload = registration.begin()?;
        let (mut file, mut size) = (upload.appender(), 0);
        loop {
            let data = match next().await? {
                Some(Part::Data(data)) => data,
                Some(Part::End(_)) => break,
                _ => return Err(invalid("the build file was cut short".into())),
            };
            size += data.len() as u64;
            if size > FILE_BYTES {
                let message = format!("a build file may be at most {} GiB", FILE_BYTES >> 30);
                return Err(Code::TooLarge.because(message));
            }
            file.append(&data).await.map_err(store_error)?;
        }
        let image = file.finish().await.map_err(store_error)?.to_bytes().into();
        upload.finish().await.map_err(store_error)?;
        let artifact = Artifact::new(&call.tenant, Kind::File, &name, image);
        registration.add_output(add_output::Part::Artifact(artifact)).await?;
        self.cx.replica.read_local(|ledger| find(ledger, &call.tenant, &name))
    }

    pub async fn clear_build_cache(&self, call: &Call) -> Result<()> {
        self.proposer.propose_now(call, |_| Ok(Command::ClearArtifacts(Empty {}))).await.map(drop)
    }
}
