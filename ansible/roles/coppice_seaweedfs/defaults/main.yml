---
# A package in conda's format, whose one program needs no other package. xtask/src/s3_servers.rs pins the same one.
coppice_seaweedfs_package: https://conda.anaconda.org/conda-forge/linux-64/seaweedfs-4.18-hfc2019e_0.conda
coppice_seaweedfs_sha256: 9267bfd6eaa3b3c0fd8278f28cca98b8f63c8593b1ab02b309aad26043445288
coppice_seaweedfs_filesystem_syncs: false
