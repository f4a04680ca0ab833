//! The simulated clients, which use the cluster during the faults and then check it.

mod api;
mod audit;
mod billing;
mod expectation;
mod operator;
mod steps;
mod timeline;
mod user;
mod volume;

use std::time::Duration;

use futures::future::{OptionFuture, join_all};
use tokio::{join, time::sleep};

pub use self::api::{Api, STEP};
use self::{operator::Operator, user::User};
use crate::{history::note, random::sleep_random};

const USERS: [&str; 3] = ["ann", "bob", "cy"];
/// Longer than the network keeps the copy of a call.
const DUPLICATE_DRAIN_TIME: Duration = Duration::from_secs(4);

/// Works until the faults have ended, and returns if every check passes.
pub async fn run(api: Api) {
    let (operator, ended) = (Operator(api.clone()), &api.env.faults_ended);
    operator.set_up().await;

    let mut users = USERS.map(|name| User::new(api.clone(), name.into()));
    let work = users.iter_mut().map(async |user| {
        while !ended.is_cancelled() {
            user.step().await;
            sleep_random(1..=600).await;
        }
    });
    let do_maintenance = async {
        while !ended.is_cancelled() {
            operator.do_maintenance().await;
        }
    };
    let declare_lost_workers = async {
        while !ended.is_cancelled() {
            operator.declare_lost_workers().await;
        }
    };
    let share_volume = OptionFuture::from(api.env.has_volume.then(|| volume::work(&api)));
    join!(
        share_volume,
        join_all(work),
        do_maintenance,
        declare_lost_workers,
        operator.replace_member()
    );

    sleep(DUPLICATE_DRAIN_TIME).await;
    note!("the audit begins");
    let lost = audit::restore_fleet(&operator).await;
    operator.set_pool(0).await;
    audit::delete_orphans(&api, &users).await;
    audit::await_checkpoints(&api).await;
    join_all(users.iter_mut().map(audit::read_back)).await;
    if api.env.has_volume {
        volume::read_back(&api).await;
    }
    audit::delete_orphans(&api, &users).await;
    if api.env.has_volume {
        volume::delete(&api).await;
    }
    audit::find_no_leak(&operator, &lost).await;
    billing::check(&api).await;
}
