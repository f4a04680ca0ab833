//! Serves the network log of a running VM, to gateways from before histories.

use std::sync::Arc;

use coppice_egress::Error;
use coppice_proto::{
    Call, Code,
    cluster::{Empty, NetworkLog, traffic_server::Traffic},
};
use tonic::{Request, Response, Status};

use crate::{error::explain, host::Host, reconciler::Reconciler};

pub struct NetworkLogs {
    pub host: Arc<Host>,
    pub reconciler: Arc<Reconciler>,
}

#[tonic::async_trait]
impl Traffic for NetworkLogs {
    async fn get_network_log(
        &self,
        request: Request<Empty>,
    ) -> Result<Response<NetworkLog>, Status> {
        let placement = self.reconciler.placement(&Call::of(&request))?;
        let read = async {
            match self.host.gateway.supervisor.get().await?.client.log(placement.as_str()).await {
                Err(Error::NotAttached(_)) => Ok(Vec::new()),
                records => Ok(records?),
            }
        };
        let failed = |error| explain(Code::WorkerUnreachable, "reading the network log", &error);
        Ok(Response::new(NetworkLog { records: read.await.map_err(failed)? }))
    }
}
