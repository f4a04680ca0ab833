//! The tests, a file for each topic.

mod access;
mod answers;
mod bad_input;
mod branches;
mod buckets;
mod checkpoints;
mod cli;
mod collection;
mod commands;
mod confinement;
mod console;
mod credentials;
mod dev_servers;
mod diffs;
mod disk_limits;
mod dockerfile_styles;
mod dockerfiles;
mod durability;
mod e2b;
mod e2b_templates;
mod events;
mod files;
mod fleet;
mod folders;
mod frameworks;
mod free_blocks;
mod freed_memory;
mod guides;
mod history;
mod hostile_guests;
mod images;
mod interpreter;
mod interrupted_snapshots;
mod keys;
mod lifetime;
mod loadtest;
mod mcp;
mod memory;
mod mounts;
mod network;
mod output;
mod pager;
mod policies;
mod pools;
mod ports;
mod programs;
mod proxies;
mod python_sdk;
mod registries;
mod restarts;
mod restores;
mod runtime;
mod sandboxes;
mod scopes;
mod sharing;
mod sign_in;
mod snapshots;
mod stalled_vcpus;
mod standby;
mod steps;
mod store_faults;
mod stored_files;
mod suspend;
mod templates;
mod tenant_settings;
mod timeline_api;
mod timeline_cli;
mod typescript_sdk;
mod undo;
mod upgrade;
mod usage;
mod vmm_releases;
mod volume_server;
mod volumes;
mod webhooks;

use crate::case::Case;

pub fn all() -> Vec<Case> {
    let topics = [
        sandboxes::cases(),
        bad_input::cases(),
        commands::cases(),
        console::cases(),
        runtime::cases(),
        output::cases(),
        files::cases(),
        folders::cases(),
        free_blocks::cases(),
        ports::cases(),
        dev_servers::cases(),
        templates::cases(),
        dockerfiles::cases(),
        dockerfile_styles::cases(),
        vmm_releases::cases(),
        images::cases(),
        registries::cases(),
        confinement::cases(),
        disk_limits::cases(),
        pools::cases(),
        hostile_guests::cases(),
        suspend::cases(),
        standby::cases(),
        restores::cases(),
        snapshots::cases(),
        interrupted_snapshots::cases(),
        branches::cases(),
        stored_files::cases(),
        timeline_api::cases(),
        diffs::cases(),
        history::cases(),
        undo::cases(),
        steps::cases(),
        mounts::cases(),
        lifetime::cases(),
        usage::cases(),
        events::cases(),
        tenant_settings::cases(),
        volumes::cases(),
        volume_server::cases(),
        collection::cases(),
        sharing::cases(),
        store_faults::cases(),
        stalled_vcpus::cases(),
        access::cases(),
        keys::cases(),
        scopes::cases(),
        sign_in::cases(),
        answers::cases(),
        checkpoints::cases(),
        durability::cases(),
        memory::cases(),
        freed_memory::cases(),
        restarts::cases(),
        pager::cases(),
        cli::cases(),
        timeline_cli::cases(),
        guides::cases(),
        upgrade::cases(),
        loadtest::cases(),
        network::cases(),
        policies::cases(),
        credentials::cases(),
        proxies::cases(),
        webhooks::cases(),
        buckets::cases(),
        programs::cases(),
        e2b::cases(),
        e2b_templates::cases(),
        interpreter::cases(),
        typescript_sdk::cases(),
        frameworks::cases(),
        mcp::cases(),
        python_sdk::cases(),
        fleet::cases(),
    ];
    topics.into_iter().flatten().collect()
}
