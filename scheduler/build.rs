//! Generates the types of what schedulers store and send each other.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=protos");
    println!("cargo::rerun-if-changed=../proto/protos");
    let files = ["records.proto", "commands.proto", "raft.proto"];
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".")
        .btree_map(".")
        .message_attribute(".coppice.scheduler.v1.Position", "#[derive(PartialOrd, Ord)]")
        .extern_path(".coppice.cluster.v1", "::coppice_proto::cluster")
        .compile_fds(protox::compile(files, ["protos", "../proto/protos"])?)?;
    Ok(())
}
