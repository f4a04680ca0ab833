//! The fake worker's builds. A "Dockerfile" is its steps' keys, one a line.

use coppice_proto::cluster::{
    assembly_event::{InputQuery, Kind, StepResult},
    assembly_server::Assembly,
};
use futures::{StreamExt, stream::BoxStream};
use tonic::{Response, Status};

use super::*;

pub struct Assembler(pub Arc<FakeWorker>);

#[tonic::async_trait]
impl Assembly for Assembler {
    type AssembleStream = BoxStream<'static, Result<AssemblyEvent, Status>>;

    async fn assemble(
        &self,
        request: Request<Streaming<AssemblyRequest>>,
    ) -> Result<Response<Self::AssembleStream>, Status> {
        let (worker, mut requests) = (self.0.clone(), request.into_inner());
        let events = async_stream::stream! {
            let mut next = async || requests.message().await.unwrap().unwrap().kind.unwrap();
            let assembly_request::Kind::Job(job) = next().await else { panic!("no job") };
            let Some(disk_spec::Source::Dockerfile(file)) = job.disk_spec.unwrap().source else {
                yield Err(Status::unimplemented("the fake worker builds only Dockerfiles"));
                return;
            };
            let steps: Vec<_> = file.text.lines().map(String::from).collect();
            let query = InputQuery { steps: steps.clone(), files: file.context, templates: vec![] };
            yield Ok::<_, Status>(Kind::InputQuery(query));
            let assembly_request::Kind::Inputs(inputs) = next().await else { panic!("no inputs") };

            let mut disk = None;
            for (page, key) in (0..).zip(steps) {
                if let Some(cached) = inputs.steps.get(&key) {
                    disk = Some(cached.clone());
                    continue;
                }
                yield Ok(Kind::Line(BuildLine::new(build_line::Kind::Step, &key)));
                worker.dirty.lock().push((page, key.as_bytes()[0]));
                let made = worker.upload(&job.upload, &job.keys, disk.as_deref()).await;
                let disk = disk.insert(made.images.unwrap().disk).clone();
                yield Ok(Kind::StepResult(StepResult { key, disk }));
            }
            yield match worker.gate().await {
                Some(fault) => Err(fault.into()),
                None => Ok(Kind::Built(BuiltDisk { disk: disk.unwrap(), setup: None })),
            };
        };
        Ok(Response::new(events.map(|kind| Ok(AssemblyEvent { kind: Some(kind?) })).boxed()))
    }
}
