//! A gateway's readiness and gauges.

use std::sync::Arc;

use coppice_telemetry::{Probe, Scrape};

use crate::{service::Services, tls::Tls};

pub struct GatewayProbe {
    pub services: Arc<Services>,
    pub tls: Option<Tls>,
}

#[tonic::async_trait]
impl Probe for GatewayProbe {
    async fn readiness(&self) -> Result<(), String> {
        self.services.routes.ready().map_err(|error| error.message)
    }

    async fn measure(&self, scrape: &mut Scrape) {
        let open = self.services.streams.open() as u64;
        scrape.gauge("coppice_gateway_open_streams", "Open streams on this gateway", open);
        if let Some(expiry) = self.tls.as_ref().and_then(Tls::expiry) {
            let name = "coppice_public_certificate_expiry_timestamp_seconds";
            scrape.time(name, "When the API's TLS certificate expires", expiry);
        }
    }
}
