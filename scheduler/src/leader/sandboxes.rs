//! The lifecycle calls: create, update, delete, pause, suspend, resume and wake. Each plans a
//! command here, and `ledger::lifecycle` applies it.

use std::{future::ready, num::NonZero, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Result, SandboxId,
    cluster::{
        BASE_TEMPLATE, CreateRequest, LifetimeChange, ListSandboxesRequest, MapChange, ReasonCode,
        ResumeRequest, Route, SandboxFilter, Size, State, UpdateRequest, create_request,
    },
};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, timeout_at};

use super::{
    context::Context,
    fleet::{Fleet, placement::Requirements},
    journal::Journal,
    proposer::{Attempt, Plan, Proposer},
    queries::Queries,
    settings::{default_outbound, with_defaults},
    templates::{
        prepare::{Preparation, TemplatePreparer},
        version::Version,
    },
    validate,
};
use crate::{
    feed::Topic,
    ledger::{Ledger, Usage, pool_key},
    stored::{
        CaptureIds, Command, Create, Flavor, Operation, Resume, Sandbox, Settings, Suspend,
        Suspension, Target, Update, create::Source, resume::DiskOnly, suspension::Cause,
    },
};

const MAX_CONCURRENT_DELETES: usize = 64;
/// How long a delete waits for the last disk of a sandbox that has `history_s`.
const LAST_DISK_WAIT: Duration = Duration::from_secs(5);

/// Why a create cannot be proposed yet.
enum CreateBlocker {
    Missing(Box<Preparation>),
    /// An earlier attempt of this call has already created the sandbox.
    Exists(SandboxId),
}

/// Why a suspended sandbox is being restored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RestoreCause {
    Resume,
    /// A command or other traffic needs the sandbox. This restores only a wakeable one.
    Request,
    /// The sandbox lost its worker, and the scheduler restores it unasked.
    Reschedule,
}

pub struct Sandboxes {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    preparer: Arc<TemplatePreparer>,
    queries: Arc<Queries>,
    events: Arc<Journal>,
}

impl Sandboxes {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        proposer: &Arc<Proposer>,
        preparer: &Arc<TemplatePreparer>,
        queries: &Arc<Queries>,
        events: &Arc<Journal>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            proposer: proposer.clone(),
            preparer: preparer.clone(),
            queries: queries.clone(),
            events: events.clone(),
        }
    }

    pub async fn create(&self, call: &Call, request: &CreateRequest) -> Result<Route> {
        let request = &self.cx.replica.read_local(|it| it.view(call)?.confine_create(request))?;
        loop {
            match self
                .proposer
                .try_propose(call, |ledger| self.plan_create(ledger, call, request))
                .await?
            {
                Attempt::Accepted(progress, _) => return progress.answer().await?.into_route(),
                Attempt::Blocked(CreateBlocker::Missing(work)) => {
                    self.preparer.prepare(*work, Some(&call.tenant)).await?
                }
                Attempt::Blocked(CreateBlocker::Exists(id)) => {
                    return self.join_create(call, &id).await;
                }
            }
        }
    }

    async fn join_create(&self, call: &Call, id: &SandboxId) -> Result<Route> {
        let changes = self.cx.replica.feed.subscribe(Topic::Sandbox(id.clone()));
        let outcome = |ledger: &Ledger| {
            let sandbox = ledger.sandbox(&call.tenant, id.as_str())?;
            match (sandbox.state(), &sandbox.reason) {
                (State::Starting, _) => Ok(None),
                (State::Deleted, Some(why)) if !why.is(ReasonCode::Requested) => {
                    Err(why.clone().into())
                }
                _ => {
                    ledger.live_sandbox(&call.tenant, id.as_str()).map(|it| Some(ledger.route(&it)))
                }
            }
        };
        loop {
            match self.cx.replica.read_local(outcome)? {
                Some(route) => return Ok(route),
                None => _ = changes.next().await,
            }
        }
    }

    fn plan_create(
        &self,
        ledger: &Ledger,
        call: &Call,
        request: &CreateRequest,
    ) -> Result<Plan<CreateBlocker>> {
        let Some(tenant) = ledger.tenants.get(&call.tenant) else {
            return Err(Code::Unauthorized.because(format!("there is no tenant {:?}", call.tenant)));
        };
        let sandbox = match request.id.as_str() {
            "" => SandboxId::random().into(),
            id if ledger.sandboxes.contains(id) => {
                return Ok(Plan::Blocked(CreateBlocker::Exists(SandboxId::from_stored(id))));
            }
            id if SandboxId::could_be(id) => id.to_owned(),
            id => return Err(Code::InvalidRequest.because(format!("{id:.80?} is no sandbox's id"))),
        };
        let place = |requirements: &Requirements| {
            ledger.check_size(&call.tenant, Size::default(), requirements.size)?;
            ledger.check_quota(
                &call.tenant,
                Usage::default(),
                Usage::running(requirements.size, 1),
            )?;
            self.fleet.placer(ledger).place(requirements)
        };
        let checkpoint_s = tenant.checkpoint_s.map_or(self.cx.config.checkpoint_s, NonZero::new);
        let defaults = tenant.defaults.unwrap_or_default();
        ledger.check_lifetime(&call.tenant, request.lifetime)?;
        let lifetime = Some(with_defaults(request.lifetime.unwrap_or_default(), &defaults));
        let mut settings = Settings::new(request, checkpoint_s.map(NonZero::get))?;
        settings.created_by = call.key_id();
        if !request.volumes.is_empty() {
            settings.set_mounts(&ledger.view(call)?, &request.volumes)?;
        }
        settings.note_token_key(ledger, &request.token_key);
        // An old gateway names no key, and sends E2B's open policy as if its client had asked for it.
        let is_translated = request.network.as_ref().is_some_and(|it| !it.source.is_empty());
        if defaults.network.is_some() && is_translated && call.key.is_empty() {
            return Err(Code::Conflict.because(
                "this gateway is too old to apply the tenant's default network policy; finish its \
                 upgrade",
            ));
        }
        let names_no_policy = request.network.is_none() || request.network_is_implied;
        if let Some(network) = defaults.network.filter(|_| names_no_policy) {
            settings.outbound = Some(default_outbound(ledger, &call.tenant, network)?);
        } else if let Some(network) = request.network.clone() {
            settings.outbound = Some(validate::outbound(ledger, &call.tenant, network)?);
        }
        let (size, worker, source) = match &request.source {
            Some(create_request::Source::Snapshot(id_or_name)) => {
                let snapshot = ledger.view(call)?.snapshot(id_or_name)?;
                let size = validate::resize(snapshot.size(), request.size, request.disk_only)?;
                let id = snapshot.info.id;
                let (class, source) = match snapshot.info.class {
                    _ if request.disk_only => (None, Source::SnapshotDisk(id)),
                    Some(class) => (Some(class), Source::Snapshot(id)),
                    None => {
                        return Err(Code::Conflict.because(format!(
                            "snapshot {id} holds only a disk; create from it with disk_only"
                        )));
                    }
                };
                settings.env = snapshot.env;
                settings.extend(&request.labels, &request.env, lifetime)?;
                let requirements = Requirements {
                    is_new: true,
                    cached_on: snapshot.worker.as_deref(),
                    ..Requirements::new(size, class, &settings)
                };
                (size, place(&requirements.restoring(&snapshot.images))?, source)
            }
            source => {
                let template = match source {
                    Some(create_request::Source::Template(name)) => name,
                    _ => BASE_TEMPLATE,
                };
                let version = Version::find(ledger, &call.tenant, template)?;
                let (template, size) = (&version.name, version.size(request.size)?);
                settings.extend(&request.labels, &request.env, lifetime)?;
                let pool = Some(pool_key(template, size));
                let worker = place(&Requirements {
                    is_new: true,
                    pool,
                    ..Requirements::new(size, None, &settings)
                })?;
                let flavor = Flavor::on(worker, template, size);
                if let Some(work) = Preparation::needed(ledger, &flavor, worker) {
                    ledger.check_name(&call.tenant, request.name.as_deref(), "")?;
                    return Ok(Plan::Blocked(CreateBlocker::Missing(work.into())));
                }
                (size, worker, Source::Warm(flavor))
            }
        };
        validate::room_for_history(ledger, &call.tenant, &settings)?;
        let target = Target { sandbox, worker: worker.name.clone() };
        Ok(Command::Create(Create { target, settings, size, source: Some(source) }).into())
    }

    pub async fn update(&self, call: &Call, request: &UpdateRequest) -> Result<Route> {
        let plan = |ledger: &Ledger| {
            let sandbox = match changes_only_history_s(request) {
                true => ledger.view(call)?.sandbox_with_history(&request.sandbox)?,
                false => ledger.view(call)?.live_sandbox(&request.sandbox)?,
            };
            let host = sandbox.worker().and_then(|worker| ledger.hosts.get(worker));
            let Sandbox { id, version, mut settings, .. } = sandbox;
            let had_history = settings.lifetime.history_s.is_some();
            ledger.check_lifetime(&call.tenant, request.lifetime)?;
            settings.patch(request)?;
            if !had_history {
                validate::room_for_history(ledger, &call.tenant, &settings)?;
            }
            if let Some(info) = host.map(|host| &host.worker.info).filter(|it| !it.records_steps)
                && settings.lifetime.timeline.is_some()
            {
                return Err(Code::Conflict.because(format!(
                    "sandbox {id} is on worker {}, which must be upgraded to record a timeline",
                    info.name
                )));
            }
            settings.note_token_key(ledger, &request.token_key);
            let restart_ttl = request.lifetime.is_some_and(|change| change.ttl_s.is_some());
            Ok(Command::Update(Update { sandbox: id, version, settings, restart_ttl }))
        };
        let route = self.proposer.propose_now(call, plan).await?.into_route()?;
        Ok(self.fleet.presence.mark_if_unreachable(route))
    }

    pub async fn delete(&self, call: &Call, id_or_name: &str) -> Result<Route> {
        let route = self.commit_delete(call, id_or_name.to_owned()).await?;
        Ok(self.settle_delete(route, Instant::now() + LAST_DISK_WAIT).await)
    }

    pub async fn delete_all(&self, call: &Call, filter: SandboxFilter) -> Result<Vec<Route>> {
        if filter == SandboxFilter::default() {
            return Err(Code::InvalidRequest.because("deleting many needs a state or label filter"));
        }
        // One idempotency key cannot cover many entries, and a delete is safe to repeat without
        // one.
        let call = Call { idempotency: None, ..call.clone() };
        let mut request = ListSandboxesRequest { filter: Some(filter), ..Default::default() };
        let mut ids = Vec::new();
        loop {
            let page = self.queries.list_sandboxes(&call, &request).await?;
            ids.extend(page.items.into_iter().map(|sandbox| sandbox.id));
            let Some(cursor) = page.next_cursor else { break };
            request.cursor = Some(cursor);
        }
        let deletes = stream::iter(ids).map(|id| async {
            self.events.wait_for_room().await;
            self.commit_delete(&call, id).await
        });
        // A sandbox may have left the key's reach since it was listed.
        let is_gone = |it: &Result<Route>| it.as_ref().is_err_and(|it| it.code == Code::NotFound);
        let deletes = deletes.buffered(MAX_CONCURRENT_DELETES).filter(|it| ready(!is_gone(it)));
        let routes: Vec<_> = deletes.try_collect().await?;
        let deadline = Instant::now() + LAST_DISK_WAIT;
        Ok(stream::iter(routes).then(|it| self.settle_delete(it, deadline)).collect().await)
    }

    /// Waits a short while for a deleted sandbox's worker to be done with it. Returns its route,
    /// which by then names its last disk if it keeps one.
    async fn settle_delete(&self, mut route: Route, deadline: Instant) -> Route {
        if let Some(kept) = route.sandbox.as_ref().filter(|it| it.history_until_unix_ms.is_some()) {
            let id = SandboxId::from_stored(&kept.id);
            _ = timeout_at(deadline, self.wait_for_last_disk(&id)).await;
            let read = |it: &Ledger| Some(it.route(&it.sandboxes.get(id.as_str())?));
            route = self.cx.replica.read_local(read).unwrap_or(route);
        }
        self.wait_for_cleanup(&route).await;
        route
    }

    /// Waits while a worker that can be reached is saving a deleted sandbox's last disk.
    pub async fn wait_for_last_disk(&self, id: &SandboxId) {
        let changes = self.cx.replica.feed.subscribe(Topic::Sandbox(id.clone()));
        let is_saving = |sandbox: Sandbox| {
            sandbox.is_saving_last_disk() && self.fleet.presence.check_reachable(&sandbox).is_ok()
        };
        while self.cx.replica.read_local(|it| it.sandboxes.get(id.as_str())).is_some_and(is_saving)
        {
            changes.next().await;
        }
    }

    async fn commit_delete(&self, call: &Call, id_or_name: String) -> Result<Route> {
        let plan =
            |ledger: &Ledger| Ok(Command::Delete(ledger.view(call)?.sandbox(&id_or_name)?.id));
        self.proposer.propose_now(call, plan).await?.into_route()
    }

    async fn wait_for_cleanup(&self, route: &Route) {
        if let Some(sandbox) = &route.sandbox {
            self.cx.replica.feed.wait_for_cleanup(&SandboxId::from_stored(&sandbox.id)).await;
        }
    }

    pub async fn pause(&self, call: &Call, id_or_name: &str) -> Result<Route> {
        self.proposer
            .propose_in_order(call, id_or_name, |_, sandbox| Ok(Command::Pause(sandbox.id)))
            .await?
            .into_route()
    }

    pub async fn suspend(
        &self,
        call: &Call,
        id_or_name: &str,
        suspension: Suspension,
    ) -> Result<Route> {
        let plan = |_: &Ledger, sandbox: Sandbox| {
            Ok(Command::Suspend(Suspend {
                sandbox: sandbox.id,
                capture_ids: CaptureIds::random(),
                suspension,
            }))
        };
        let route = self.proposer.propose_in_order(call, id_or_name, plan).await?.into_route()?;
        // A VM that is being ended never runs again, so only a standby VM is worth waiting for.
        let id = route.sandbox.as_ref().map_or("", |sandbox| &sandbox.id);
        if self.cx.replica.read_local(|it| it.sandboxes.get(id)?.standby).is_some() {
            self.wait_for_cleanup(&route).await;
        }
        Ok(route)
    }

    pub async fn resume(&self, call: &Call, request: &ResumeRequest) -> Result<Route> {
        let plan = |ledger: &Ledger, sandbox: Sandbox| {
            let boots = match sandbox.state() {
                State::Running if request.as_needed => false,
                State::Suspended if request.as_needed && sandbox.head.machine.is_none() => true,
                _ => request.disk_only,
            };
            let size = validate::resize(sandbox.size, request.size, boots)?;
            if !boots {
                return self.plan_restore(ledger, sandbox, RestoreCause::Resume);
            }
            ledger.check_growth(&sandbox, size)?;
            self.fleet.check_reclaims_done(ledger, &sandbox)?;
            let worker = Some(
                self.fleet
                    .placer(ledger)
                    .place(&Requirements::of(&sandbox, size, None))?
                    .name
                    .clone(),
            );
            let disk_only = Some(DiskOnly { size, capture_ids: CaptureIds::random() });
            Ok(Command::Resume(Resume { sandbox: sandbox.id, worker, only_wake: false, disk_only }))
        };
        self.proposer.propose_in_order(call, &request.sandbox, plan).await?.into_route()
    }

    pub fn plan_restore(
        &self,
        ledger: &Ledger,
        sandbox: Sandbox,
        cause: RestoreCause,
    ) -> Result<Command> {
        let (class, only_wake) = (ledger.class_of(&sandbox), cause != RestoreCause::Resume);
        let restores = if only_wake {
            sandbox.should_wake()
        } else {
            sandbox.state() == State::Suspended && class.is_some()
        };
        let mut worker = None;
        if restores {
            ledger.check_growth(&sandbox, sandbox.size)?;
            self.fleet.check_reclaims_done(ledger, &sandbox)?;
            let reschedule = sandbox.reschedule.as_ref().filter(|_| only_wake);
            let requirements = Requirements {
                headroom: cause == RestoreCause::Reschedule
                    && reschedule
                        .is_some_and(|reschedule| reschedule.evicted() == Cause::MemoryPressure),
                avoid: reschedule.and_then(|reschedule| reschedule.avoid.as_deref()),
                home: reschedule.and_then(|reschedule| reschedule.home.as_deref()),
                standby_on: sandbox.standby_worker(),
                ..Requirements::of(&sandbox, sandbox.size, class)
            };
            worker = Some(self.fleet.placer(ledger).place(&requirements)?.name.clone());
        }
        Ok(Command::Resume(Resume { sandbox: sandbox.id, worker, only_wake, disk_only: None }))
    }

    pub async fn wake(&self, call: &Call, id_or_name: &str) -> Result<Route> {
        // The idempotency key belongs to the request that triggered the wake, not to the wake
        // itself.
        let call = Call { idempotency: None, ..call.clone() };
        let id =
            self.cx.replica.read(|ledger| ledger.view(&call)?.sandbox(id_or_name)).await??.id();
        let changes = self.cx.replica.feed.subscribe(Topic::Sandbox(id.clone()));
        loop {
            let read = |ledger: &Ledger| {
                ledger
                    .sandbox(&call.tenant, id.as_str())
                    .map(|sandbox| (ledger.route(&sandbox), sandbox))
            };
            let (route, sandbox) = self.cx.replica.read_local(read)?;
            if sandbox.should_wake() {
                let plan = |ledger: &Ledger, sandbox| {
                    self.plan_restore(ledger, sandbox, RestoreCause::Request)
                };
                return self
                    .proposer
                    .propose_in_order(&call, id.as_str(), plan)
                    .await?
                    .into_route();
            }
            let changing = sandbox.operation().is_some_and(Operation::changes_state);
            if !changing || self.fleet.presence.check_reachable(&sandbox).is_err() {
                return Ok(self.fleet.presence.mark_if_unreachable(route));
            }
            changes.next().await;
        }
    }
}

/// Whether an update is the one kind that a deleted sandbox accepts.
fn changes_only_history_s(request: &UpdateRequest) -> bool {
    let UpdateRequest {
        sandbox: _,
        name: None,
        labels,
        env,
        lifetime: Some(change @ LifetimeChange { history_s: Some(_), .. }),
        public_ports: None,
        token_key: _,
        rewrite_host: None,
    } = request
    else {
        return false;
    };
    labels.iter().chain(env).all(|it| *it == MapChange::default())
        && LifetimeChange { history_s: None, ..*change } == LifetimeChange::default()
}
