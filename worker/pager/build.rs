//! Generates the control protocol's code, with no need for `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=protos");
    tonic_prost_build::configure()
        .skip_debug([".coppice.pager.v1.Key"])
        .compile_fds(protox::compile(["pager.proto", "handover.proto"], ["protos"])?)?;
    Ok(())
}
