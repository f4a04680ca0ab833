//! Serves histories: those of the sandboxes that this worker holds, and stored ones by ticket.

use std::sync::Arc;

use coppice_proto::{
    Call, Code, Error, Result,
    agent::{CommandList, FollowRequest},
    disks::open_request::Purpose,
    history::{Connections, Replay, Series, Whole, history_server::History},
    limits::ENDED_COMMANDS,
};
use tonic::{Request, Response, Status};

use crate::{
    disks::Tickets,
    error::explain,
    history::{Histories, Log, Recorder, Superseded},
    reconciler::Reconciler,
};

type Reply<T> = Result<Response<T>, Status>;

pub struct HistoryService {
    pub histories: Arc<Histories>,
    pub reconciler: Arc<Reconciler>,
    pub tickets: Arc<Tickets>,
}

/// The part of a history that a call is about.
#[derive(Clone, Copy)]
enum HistorySection {
    Commands,
    Connections,
    Samples,
}

impl HistoryService {
    async fn read(&self, call: Call, part: HistorySection) -> Result<Log> {
        let log = if call.ticket.is_empty() {
            let recorder = self.histories.find(&self.reconciler.placement(&call)?);
            read_current(&recorder.ok_or_else(has_left)?, part).await
        } else {
            let grant = self.tickets.redeem(&call, Purpose::History)?;
            let image = grant.images.first();
            let image = image.ok_or_else(|| Code::Internal.because("the ticket has no image"))?;
            self.histories.read_stored(&grant.tenant, image).await
        };
        log.map_err(|error| match error.is::<Superseded>() {
            true => has_left(),
            false => explain(Code::Internal, "reading the sandbox's history", &error),
        })
    }
}

/// Commands are recorded as they happen, but the other parts only from time to time.
async fn read_current(recorder: &Arc<Recorder>, part: HistorySection) -> anyhow::Result<Log> {
    match part {
        HistorySection::Commands => recorder.catch_up().await,
        HistorySection::Connections => recorder.update_connections().await,
        HistorySection::Samples => recorder.update_samples().await?,
    }
    recorder.read().await
}

fn has_left() -> Error {
    Code::StaleEpoch.because("the sandbox has left this worker")
}

#[tonic::async_trait]
impl History for HistoryService {
    async fn list_commands(&self, request: Request<Whole>) -> Reply<CommandList> {
        let log = self.read(Call::of(&request), HistorySection::Commands).await?;
        Ok(Response::new(CommandList { items: log.commands() }))
    }

    async fn replay_command(&self, request: Request<FollowRequest>) -> Reply<Replay> {
        let log = self.read(Call::of(&request), HistorySection::Commands).await?;
        let FollowRequest { id, position } = request.get_ref();
        let replay = log.replay(id, *position).ok_or_else(|| {
            Code::NotFound.because(format!(
                "the sandbox's history has no command {id:?}; it keeps the last {ENDED_COMMANDS} \
                 that ended"
            ))
        })?;
        Ok(Response::new(replay))
    }

    async fn get_network_log(&self, request: Request<Whole>) -> Reply<Connections> {
        let log = self.read(Call::of(&request), HistorySection::Connections).await?;
        Ok(Response::new(Connections { records: log.connections() }))
    }

    async fn get_samples(&self, request: Request<Whole>) -> Reply<Series> {
        let log = self.read(Call::of(&request), HistorySection::Samples).await?;
        Ok(Response::new(Series { samples: log.samples() }))
    }
}
