//! Those who use the cluster while it suffers, and then check it.

mod api;
mod audit;
mod expectation;
mod operator;
mod steps;
mod user;

use std::time::Duration;

use futures::future::join_all;
use tokio::{join, time::sleep};

pub use self::api::Api;
use self::{operator::Operator, user::User};
use crate::{dice::dawdle, history::note};

const USERS: [&str; 3] = ["ann", "bob", "cy"];
/// Longer than the network keeps the copy of a call.
const LAST_REPEATS: Duration = Duration::from_secs(4);

/// Works until the faults have ended, and returns if every check passes.
pub async fn run(api: Api) {
    let (operator, ended) = (Operator(api.clone()), &api.site.faults_ended);
    operator.open_shop().await;

    let mut users = USERS.map(|name| User::new(api.clone(), name.into()));
    let work = users.iter_mut().map(async |user| {
        while !ended.is_cancelled() {
            user.step().await;
            dawdle(1..=600).await;
        }
    });
    let tend = async {
        while !ended.is_cancelled() {
            operator.tend().await;
        }
    };
    let mourn = async {
        while !ended.is_cancelled() {
            operator.mourn().await;
        }
    };
    join!(join_all(work), tend, mourn, operator.replace_member());

    sleep(LAST_REPEATS).await;
    note!("the audit begins");
    let lost = audit::restore_fleet(&operator).await;
    operator.set_pool(0).await;
    audit::clear_strays(&api, &users).await;
    audit::await_checkpoints(&api).await;
    join_all(users.iter_mut().map(audit::read_back)).await;
    audit::clear_strays(&api, &users).await;
    audit::find_no_leak(&operator, &lost).await;
}
