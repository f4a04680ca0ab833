---
coppice_preflight_free_gib: {scheduler: 2, worker: 20, seaweedfs: 5}
