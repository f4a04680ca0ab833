//! Sends requests to receivers, under the address rules that guests have.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_egress::EndpointResolver;
use coppice_proto::Result;
use http::{Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use tokio::{
    sync::OnceCell,
    time::{Instant, timeout, timeout_at},
};

use crate::leader::{context::Context, validate::invalid};

/// The time for a whole attempt, from the lookup to the response.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a call waits to learn whether a new URL is refused.
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
/// A response is read only so that its connection can be used again.
const MAX_RESPONSE_BYTES: usize = 64 << 10;
/// Workers join, and a node's name can move to another address.
const FLEET_LOOKUP_INTERVAL: Duration = Duration::from_secs(60);

pub struct Receivers {
    cx: Arc<Context>,
    /// Set once the client has the fleet's addresses. Without a webhook they are never looked up.
    fleet_known: OnceCell<()>,
}

impl Receivers {
    pub fn new(cx: &Arc<Context>) -> Self {
        Self { cx: cx.clone(), fleet_known: OnceCell::new() }
    }

    /// Refuses a URL that the rules forbid. A name that does not resolve yet passes, since every
    /// connection is checked anyway.
    pub async fn check(&self, url: &Uri) -> Result<()> {
        let checked = async {
            self.learn_fleet().await;
            self.cx.config.http_client.check(url).await
        };
        match timeout(CHECK_TIMEOUT, checked).await {
            Ok(Err(why)) if why.is_refusal() => Err(invalid(format!("`url` is refused: {why}"))),
            _ => Ok(()),
        }
    }

    /// Returns the receiver's status, or why it gave none. Nothing else of its response is kept.
    pub async fn send(&self, request: Request<Bytes>) -> Result<StatusCode, String> {
        self.learn_fleet().await;
        let deadline = Instant::now() + ATTEMPT_TIMEOUT;
        let response = self.cx.config.http_client.send(request.map(Full::new));
        let response = timeout_at(deadline, response).await;
        let response = response.map_err(|_| format!("no answer came in {ATTEMPT_TIMEOUT:?}"))?;
        let (head, body) =
            response.map_err(|why| format!("{:.200}", why.to_string()))?.into_parts();
        _ = timeout_at(deadline, Limited::new(body, MAX_RESPONSE_BYTES).collect()).await;
        Ok(head.status)
    }

    async fn learn_fleet(&self) {
        let start = || async {
            let (cx, mut resolver) = (self.cx.clone(), EndpointResolver::default());
            look_up_fleet(&cx, &mut resolver).await;
            self.cx.spawn(async move {
                loop {
                    _ = timeout(FLEET_LOOKUP_INTERVAL, cx.replica.endpoints().changed()).await;
                    look_up_fleet(&cx, &mut resolver).await;
                }
            });
        };
        self.fleet_known.get_or_init(start).await;
    }
}

async fn look_up_fleet(cx: &Context, resolver: &mut EndpointResolver) {
    let mut endpoints = cx.replica.endpoints().borrow().clone();
    cx.replica.read_local(|ledger| {
        endpoints.extend(ledger.hosts.values().map(|host| host.worker.info.endpoint.clone()));
    });
    cx.config.http_client.set_fleet(resolver.resolve(endpoints).await);
}
