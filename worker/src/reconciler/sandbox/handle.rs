//! How the task that owns a sandbox begins, and how the rest of the worker reaches it.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Epoch,
    cluster::{Assignment, sandbox_report::News},
};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{CheckpointTimer, Door, Sandbox, Tether, VmState};
use crate::reconciler::{context::Means, eviction::Candidate, placement::PlacementId};

/// Dropping it does nothing to the sandbox. Only [`Self::release`] ends one.
pub struct Handle {
    placement: PlacementId,
    orders: watch::Sender<Assignment>,
    /// The revision of its access that is in force.
    enforced: watch::Sender<u64>,
    released: CancellationToken,
    cleared: CancellationToken,
    /// Cancelled once any VM that an earlier process left is taken over, or known to be lost.
    adopted: CancellationToken,
    door: Arc<Door>,
}

/// Takes on a placement. The future is its whole life. It starts no VM until each of the
/// sandbox's `earlier` placements here has been cleared away.
pub fn begin(
    means: &Arc<Means>,
    order: Assignment,
    earlier: Vec<CancellationToken>,
) -> (Handle, impl Future<Output = ()> + use<>) {
    let Assignment { sandbox, tenant, epoch, .. } = &order;
    let span = tracing::info_span!("sandbox", id = sandbox, tenant, epoch);
    let (orders, updates) = watch::channel(order.clone());
    let handle = Handle {
        placement: PlacementId::of(&order),
        orders,
        enforced: watch::Sender::default(),
        released: CancellationToken::new(),
        cleared: CancellationToken::new(),
        adopted: CancellationToken::new(),
        door: Door::closed(),
    };
    let (means, berth) = (means.clone(), means.machine.clone().berth(updates.clone()));
    let tether = Arc::new(Tether::new(updates.clone()));
    let mut sandbox = Sandbox {
        means: means.clone(),
        placement: handle.placement.clone(),
        berth: berth.clone(),
        door: handle.door.clone(),
        tether: tether.clone(),
        order: order.clone(),
        updates,
        earlier,
        cleared: handle.cleared.clone(),
        vm: VmState::NotStarted,
        recorded: None,
        checkpoints: CheckpointTimer::new(
            means.checkpoint_permits.clone(),
            means.jitter.between(0.75..0.95),
        ),
        finished: None,
        uncommitted: None,
        trouble: None,
    };
    let (released, enforced) = (handle.released.clone(), handle.enforced.clone());
    let adopted = handle.adopted.clone();
    let life = async move {
        // Neither a change of policy nor one of `failover` may wait for an operation.
        tokio::select! {
            biased;
            () = released.cancelled() => {}
            never = tether.follow(&means) => match never {},
            () = sandbox.live(adopted) => {}
            never = berth.enforce_access(&enforced) => match never {},
            never = report_access(&means, &order, &enforced) => match never {},
        }
        sandbox.vanish().await;
    };
    (handle, life.instrument(span))
}

async fn report_access(
    means: &Means,
    of: &Assignment,
    enforced: &watch::Sender<u64>,
) -> Infallible {
    let mut enforced = enforced.subscribe();
    loop {
        let revision = *enforced.borrow_and_update();
        let report = async {
            if revision > 0 {
                _ = means.reporter.report(of, News::Enforced(revision)).await;
            }
            pending().await
        };
        tokio::select! {
            biased;
            _ = enforced.changed() => {}
            () = report => {}
        }
    }
}

impl Handle {
    pub fn epoch(&self) -> Epoch {
        Epoch(self.orders.borrow().epoch)
    }

    pub fn placement(&self) -> &PlacementId {
        &self.placement
    }

    pub fn latest_orders(&self) -> Assignment {
        self.orders.borrow().clone()
    }

    pub fn is_adopting(&self) -> bool {
        !self.adopted.is_cancelled()
    }

    pub fn candidate(&self) -> Candidate {
        let order = self.orders.borrow();
        Candidate {
            placement: self.placement.clone(),
            state: order.settled(),
            unused_for: match order.operation {
                Some(_) => Duration::ZERO,
                None => self.door.time_unused(),
            },
            orders: self.orders.subscribe(),
            cleared: self.cleared.clone(),
        }
    }

    pub fn update(&self, assignment: Assignment) {
        self.orders.send_replace(assignment);
    }

    /// Whether it has taken such orders before. It may have gone on from them since.
    pub fn has_vouched_for(&self, doubted: &Assignment) -> bool {
        let last = self.orders.borrow();
        (last.epoch, last.doubted_in) == (doubted.epoch, doubted.doubted_in)
    }

    /// Repeats what only the last leader was told, as it is not in the log.
    pub fn brief_new_leader(&self) {
        self.enforced.send_modify(|_| {});
    }

    /// Ends the placement, whatever it is doing, and leaves nothing of it. The token tells when.
    pub fn release(self) -> CancellationToken {
        self.released.cancel();
        self.cleared
    }

    pub fn door(&self) -> Arc<Door> {
        self.door.clone()
    }

    /// Whether `call` is meant for this very placement.
    pub fn is_meant_by(&self, call: &Call) -> bool {
        let orders = self.orders.borrow();
        orders.epoch == call.epoch && orders.tenant == call.tenant
    }

    /// Ends the calls in flight, as the worker is stopping.
    pub fn turn_away(&self) {
        self.door.close(Code::StaleEpoch.because("the sandbox's worker is stopping"));
        self.door.evict(Code::WorkerUnreachable.because("the sandbox's worker stopped"));
    }
}
