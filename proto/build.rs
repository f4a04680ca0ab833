//! Generates the gRPC code, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=protos");
    let entries = std::fs::read_dir("protos")?.collect::<Result<Vec<_>, _>>()?;
    let mut files = Vec::from_iter(entries.iter().map(std::fs::DirEntry::path));
    files.retain(|path| path.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    tonic_prost_build::configure()
        .bytes(".")
        // Sorted maps encode the same way every time, which request digests rely on.
        .btree_map(".")
        .skip_debug([".coppice.cluster.v1.Key", ".coppice.cluster.v1.Registry"])
        .skip_debug([".coppice.cluster.v1.SecretValue", ".coppice.cluster.v1.EgressAuthority"])
        .skip_debug([".coppice.cluster.v1.BuildSecret", ".coppice.cluster.v1.WebhookSecret"])
        .compile_fds(protox::compile(files, ["protos"])?)?;
    Ok(())
}
