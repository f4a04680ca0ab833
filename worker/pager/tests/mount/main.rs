//! The pager on a real mount. It and the stand-in VMMs are processes of their own, as in real use:
//! this program run again with a role.

mod disk;
mod host;
mod lifecycle;
mod memory;
mod restarts;
mod restore;
mod vmm;

use std::{env, path::Path, process::ExitCode, time::Duration};

use libtest_mimic::{Arguments, Trial};

const MIB: usize = 1 << 20;
/// Only a hung test takes this long.
const TEST_TIMEOUT: Duration = Duration::from_secs(60);

macro_rules! trials {
    ($($test:path,)*) => { vec![$(Trial::test(stringify!($test), || {
        let test = async { tokio::time::timeout(TEST_TIMEOUT, $test(host::Host::new().await)).await };
        Ok(runtime().block_on(test)?)
    })),*] };
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--as-pager", root] => return runtime().block_on(host::run_as_pager(Path::new(root))),
        ["--as-vmm", memory] => return vmm::run_as_vmm(Path::new(memory)),
        _ => {}
    }
    let trials = trials![
        disk::any_mix_of_reads_writes_and_snapshots_matches_a_plain_buffer,
        disk::a_base_under_another_key_is_read_once_that_key_is_added,
        disk::writers_to_parts_of_one_page_keep_each_others_bytes,
        disk::flushed_writes_outlive_the_loss_of_both_processes,
        disk::slow_disks_hold_up_no_other_vm,
        disk::a_full_host_disk_stalls_a_write_until_there_is_room,
        disk::a_cold_read_holds_up_no_warm_one_and_ends_at_detach,
        memory::branches_share_one_file_that_stays_warm_after_them,
        memory::nothing_changes_a_memory_file,
        memory::a_missing_chunk_stalls_a_fault_until_it_is_back,
        memory::a_killed_vmm_dies_in_a_stall_and_its_sibling_gets_the_page,
        memory::the_last_detach_ends_a_stalled_read,
        memory::scattered_faults_fetch_little_more_than_they_touch,
        memory::prefetched_pages_need_no_store,
        memory::the_least_recently_used_file_is_evicted,
        restore::a_copy_holds_its_ranges_end_to_end_or_fails,
        restore::pushed_pages_are_in_the_page_cache_before_any_read,
        restore::a_disks_first_reads_are_reported_once,
        lifecycle::attach_and_detach_are_idempotent,
        lifecycle::bad_requests_are_refused_with_their_cause,
        lifecycle::only_a_bind_mount_lets_another_user_in,
        lifecycle::a_retired_pager_serves_until_the_last_detach_and_leaves_nothing,
        lifecycle::a_second_pager_leaves_a_live_one_alone,
        restarts::random_kills_and_upgrades_cost_readers_and_writers_nothing,
        restarts::a_kill_during_any_call_changes_none_of_its_results,
        restarts::a_seal_that_left_no_file_holds_for_the_successor,
        restarts::stalled_requests_are_answered_by_a_later_server,
        restarts::a_server_that_cannot_exit_until_it_is_answered_is_replaced,
        restarts::an_upgrade_runs_the_new_program_or_else_keeps_the_old,
        restarts::a_vm_is_given_up_only_if_its_layers_stay_unreadable,
        restarts::guests_wait_while_no_server_can_start,
        restarts::a_successor_remembers_a_failed_sync,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Runtime::new().unwrap()
}

async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let mut polls = tokio::time::interval(Duration::from_millis(10));
    while !condition().await {
        polls.tick().await;
    }
}
