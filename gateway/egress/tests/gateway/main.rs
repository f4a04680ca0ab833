//! The gateway as a process of its own, which is this program run again with a role. Each test has
//! namespaces with no route out, so they need root, `ip`, `nft`, `curl`, `squid` and `microsocks`.

mod client;
mod credentials;
mod datagrams;
mod guest;
mod harness;
mod hosts;
mod lifecycle;
mod memory;
mod names;
mod parsers;
mod proxies;
mod public;
mod resolver;
mod servers;
mod streams;

use std::{env, path::Path, process::ExitCode, time::Duration};

use coppice_egress::CountingAllocator;
use libtest_mimic::{Arguments, Trial};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Only a hung test takes this long.
const TEST_TIMEOUT: Duration = Duration::from_secs(300);

/// A namespace belongs to a thread, so each test keeps to one.
macro_rules! trials {
    ($($test:path,)*) => { vec![$(Trial::test(stringify!($test), || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(runtime.block_on(async { tokio::time::timeout(TEST_TIMEOUT, $test()).await })?)
    })),*] };
}

fn main() -> ExitCode {
    if let [role, dir, settings @ ..] = &env::args().skip(1).collect::<Vec<_>>()[..]
        && role == "--as-gateway"
    {
        return harness::run_gateway(Path::new(dir), settings);
    }
    let trials = trials![
        names::no_query_leaves_for_a_refused_name,
        names::an_allowed_name_has_one_synthetic_address_and_no_other_record,
        names::malformed_queries_do_not_stop_the_resolver,
        names::a_forged_address_still_leads_to_the_real_one,
        names::addresses_stay_valid_under_another_gateway,
        names::reserved_addresses_are_refused_until_the_operator_opens_them,
        names::an_opened_range_still_needs_a_rule,
        names::the_fleets_addresses_are_refused,
        names::every_address_is_checked_at_every_dial,
        public::answers_are_real_and_a_missing_name_says_so,
        public::a_denied_name_is_never_looked_up,
        public::answers_leave_out_refused_addresses,
        public::internal_zones_and_private_reverse_names_never_answer,
        public::a_name_with_its_own_rule_or_only_ipv6_keeps_a_synthetic_address,
        public::a_change_applies_to_connections_that_were_made_to_real_addresses,
        public::a_held_address_follows_a_new_policy_under_another_gateway,
        hosts::a_refusal_names_the_host_and_the_rule,
        hosts::every_request_must_be_for_the_tls_name,
        hosts::every_plain_request_goes_to_its_own_host,
        hosts::a_request_with_two_hosts_or_none_is_refused,
        hosts::no_request_can_be_smuggled,
        hosts::a_body_that_may_go_unread_is_the_last_on_its_connection,
        hosts::an_http2_body_cannot_be_shorter_than_it_says,
        hosts::no_other_header_names_a_host_or_a_path,
        hosts::a_hello_with_no_name_is_refused,
        hosts::a_hello_in_many_pieces_is_read_whole,
        hosts::a_rule_without_a_port_allows_only_http_and_https,
        hosts::http_is_inspected_on_any_port_of_a_name,
        hosts::a_denied_name_is_refused_at_an_allowed_address,
        streams::large_bodies_stream_both_ways_between_any_versions,
        streams::an_unfinished_answer_arrives_and_holds_up_no_other,
        streams::requests_at_once_share_one_http2_connection,
        streams::grpc_keeps_its_trailers,
        streams::a_websocket_is_joined_to_its_server,
        streams::a_guests_connection_outlives_the_servers,
        streams::common_http1_client_behaviours_work,
        streams::curl_accepts_the_gateways_certificates,
        streams::cookies_are_joined_for_an_http1_server,
        streams::passthrough_shows_the_servers_own_certificate,
        streams::a_name_with_a_port_serves_any_protocol,
        streams::a_relay_keeps_every_byte_and_passes_on_a_half_close,
        credentials::a_credential_replaces_the_guests_header,
        credentials::basic_credentials_work_under_public_and_on_other_ports,
        credentials::a_credential_goes_only_to_its_host_and_path_over_https,
        credentials::a_trace_request_gets_no_credential,
        credentials::a_redirect_is_left_to_the_guest_and_carries_no_credential,
        credentials::a_credential_grants_no_access_and_is_one_sandboxs_own,
        credentials::nothing_is_sent_to_a_server_that_is_not_verified,
        credentials::rotation_and_deletion_reach_an_open_connection,
        credentials::a_value_cannot_add_a_header_line,
        proxies::every_kind_of_connection_goes_through_the_proxy,
        proxies::a_proxy_that_refuses_is_named_with_its_reason,
        proxies::a_refused_login_is_not_tried_for_the_next_address,
        proxies::a_lost_query_is_repeated_before_its_name_is_left_to_the_proxy,
        proxies::the_policy_and_the_bypass_list_apply_before_the_proxy,
        proxies::an_unresolved_name_needs_the_operators_declaration,
        proxies::the_client_goes_through_the_proxy_and_checks_addresses_first,
        client::it_reaches_public_servers_and_follows_no_redirect,
        client::it_refuses_what_a_guest_may_not_reach,
        client::it_checks_a_name_again_for_each_connection,
        client::it_sends_nothing_to_a_server_that_is_not_verified,
        datagrams::datagrams_reach_only_the_allowed_names_and_ports,
        datagrams::a_change_ends_the_flows_and_closes_the_ports_that_it_no_longer_allows,
        datagrams::flows_are_bounded_and_share_the_bandwidth,
        datagrams::a_slow_name_holds_up_no_other_flow,
        datagrams::behind_a_proxy_udp_needs_the_bypass_list,
        lifecycle::a_change_ends_only_the_connections_that_it_no_longer_allows,
        lifecycle::a_change_to_inspection_ends_what_was_passed_through,
        lifecycle::a_refusal_does_not_outlast_its_rule_on_a_kept_connection,
        lifecycle::connections_are_limited_for_each_sandbox,
        lifecycle::http2_is_no_way_round_the_limit,
        lifecycle::a_sandboxs_connections_share_its_bandwidth,
        lifecycle::a_handshake_that_stalls_is_ended,
        lifecycle::the_log_lists_what_was_reached_and_refused_within_a_bound,
        lifecycle::tls_needs_a_ca_that_has_not_expired,
        lifecycle::a_certificate_does_not_tell_when_a_neighbour_asked_for_it,
        lifecycle::detaching_closes_everything_and_lets_a_retired_gateway_exit,
        lifecycle::nothing_leaves_when_the_gateway_is_dead,
        lifecycle::every_thread_runs_without_privilege,
        lifecycle::a_second_gateway_and_a_garbled_call_leave_the_first_serving,
        lifecycle::idle_sandboxes_cost_little_and_leave_no_descriptor,
        memory::answers_that_are_not_read_are_held_within_the_limit,
        memory::full_sockets_count_and_a_small_connection_outlasts_them,
        memory::what_has_passed_through_a_connection_does_not_count,
        parsers::damaged_input_breaks_no_parser,
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
