---
coppice_seaweedfs_version: "4.18"
coppice_seaweedfs_archive: https://github.com/seaweedfs/seaweedfs/releases/download/VERSION/linux_amd64.tar.gz
# If this is empty, the archive is checked against the `.md5` file that its makers publish beside it.
coppice_seaweedfs_sha256: ""
coppice_seaweedfs_filesystem_syncs: false
