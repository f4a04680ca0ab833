//! Generates the gRPC code, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=protos");
    let files =
        "admin agent disks enrolment fleet history members model network scheduler templates";
    let files = files.split(' ').chain(["volumes"]).map(|name| format!("{name}.proto"));
    tonic_prost_build::configure()
        .bytes(".")
        // Sorted maps encode the same way every time, which request digests rely on.
        .btree_map(".")
        .skip_debug([".coppice.cluster.v1.Key", ".coppice.cluster.v1.Registry"])
        .skip_debug([".coppice.cluster.v1.SecretValue", ".coppice.cluster.v1.EgressAuthority"])
        .skip_debug([".coppice.cluster.v1.BuildSecret"])
        .compile_fds(protox::compile(files, ["protos"])?)?;
    Ok(())
}
