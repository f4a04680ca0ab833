//! The leader's side of a worker's making a disk: it lends what the worker asks for, and records
//! each step as it is finished.

use std::sync::Arc;

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    cluster::{
        BuiltDisk, Captured, Images, Setup, Supply,
        assembly_client::AssemblyClient,
        assembly_event::{Kind, StepResult, Wanted},
        supply::{self, Loan, Order},
    },
};
use tokio::sync::mpsc;
use tokio_stream::{StreamExt, wrappers::ReceiverStream};

use super::{Preparation, Version, build::Job, prepare::unreachable, request};
use crate::{
    leader::{Leader, uploads::Registration, validate},
    ledger::Row,
    stored::{Flavor, Piece, deliver::Part, piece},
};

impl Leader {
    /// Also gives the setups of the templates that it builds on.
    pub(super) async fn assemble(
        self: &Arc<Self>,
        job: &Job,
        registration: &Registration,
    ) -> Result<(BuiltDisk, Vec<Setup>)> {
        let Job { tenant, outbound, worker, .. } = job;
        let order = self.replica.peek(|ledger| {
            Result::<_>::Ok(Order {
                tenant: tenant.clone(),
                upload: registration.id.clone(),
                keys: self.keys_to_send(ledger, Some(tenant))?,
                blueprint: job.request.blueprint.clone(),
                size: Some(job.size),
                network: Some(outbound.network.clone()),
                secrets: self.secrets_to_send(ledger, tenant, Some(outbound))?,
            })
        })?;
        let (loans, later) = mpsc::channel(1);
        let supplies = tokio_stream::once(supply::Kind::Order(order))
            .chain(ReceiverStream::new(later).map(supply::Kind::Loan))
            .map(|kind| Supply { kind: Some(kind) });
        let events = AssemblyClient::new(self.link(worker)?).assemble(supplies).await;
        let mut events = events.map_err(|status| unreachable(worker, status))?.into_inner();

        let mut bases = Vec::new();
        while let Some(event) = events.message().await.map_err(|it| unreachable(worker, it))? {
            match event.kind {
                Some(Kind::Line(line)) => job.journal.write(line),
                Some(Kind::Wanted(wanted)) => {
                    let loan = self.lend(job, registration, wanted).await?;
                    bases.extend(loan.templates.values().filter_map(|it| it.setup.clone()));
                    _ = loans.send(loan).await;
                }
                Some(Kind::Stepped(StepResult { key, disk })) => {
                    request::file_name(&key)?;
                    let piece = Piece::new(tenant, piece::Kind::Step, &key, sound(disk)?);
                    registration.deliver(Part::Piece(piece)).await?;
                }
                Some(Kind::Built(built)) => {
                    return Ok((BuiltDisk { disk: sound(built.disk)?, ..built }, bases));
                }
                None => {}
            }
        }
        Err(Code::BuildFailed.because(format!("worker {} ended with no result", worker.name)))
    }

    async fn lend(
        self: &Arc<Self>,
        job: &Job,
        registration: &Registration,
        Wanted { templates, files, steps }: Wanted,
    ) -> Result<Loan> {
        let mut versions = Vec::new();
        for reference in &templates {
            versions.push(self.base_disk(job, reference).await?);
        }
        let key = |kind, name: &String| Piece::new(&job.tenant, kind, name, Bytes::new()).key();
        let wanted = [(piece::Kind::File, &files), (piece::Kind::Step, &steps)];
        let keys = wanted.iter().flat_map(|(kind, names)| names.iter().map(|it| key(*kind, it)));
        let held = registration.borrow(keys.collect(), versions.clone()).await?;

        let [files, steps] = wanted.map(|(kind, names)| {
            let lent = |name: &String| Some((name.clone(), held.get(&key(kind, name))?.clone()));
            names.iter().filter_map(lent).collect()
        });
        let templates = templates.into_iter().zip(versions).filter_map(|(reference, version)| {
            let setup = self.replica.peek(|ledger| ledger.templates.get(&version))?.setup();
            Some((reference, BuiltDisk { disk: held.get(&version)?.clone(), setup }))
        });
        Ok(Loan { templates: templates.collect(), files, steps })
    }

    /// The version that a reference stands for, once its disk is in the store.
    async fn base_disk(self: &Arc<Self>, job: &Job, reference: &str) -> Result<String> {
        let version = self.replica.peek(|ledger| Version::find(ledger, &job.tenant, reference))?;
        version.size(Some(job.size.into()))?;
        let flavor = Flavor::on(&job.worker, &version.name, job.size);
        let needed = self.replica.peek(|ledger| Preparation::needed(ledger, &flavor, &job.worker));
        if let Some(disk) = needed.filter(Preparation::makes_a_disk) {
            self.prepare(disk, None).await?;
        }
        Ok(version.name)
    }
}

fn sound(disk: Bytes) -> Result<Bytes> {
    let images = Some(Images { disk, machine: None });
    Ok(validate::images(&Captured { images, ..Captured::default() })?.disk)
}
