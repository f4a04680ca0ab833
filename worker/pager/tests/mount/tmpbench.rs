use std::{fs::File, os::unix::fs::{FileExt, OpenOptionsExt}, time::Instant};
#[repr(align(4096))] struct P([u8;4096]);
pub async fn speed(host: crate::host::Host) {
    let disk = host.disk("vm", &coppice_storage::ImageRef::zeros(64<<20)).await;
    std::fs::write(host.path("plain"), vec![1;64<<20]).unwrap();
    let plain = File::options().read(true).write(true).custom_flags(nix::libc::O_DIRECT).open(host.path("plain")).unwrap();
    plain.sync_all().unwrap();
    let mut p = Box::new(P([3;4096]));
    for (n,f) in [("ours",&disk),("plain",&plain)] { for op in ["read0","write","rewrite","read"] {
        let mut t = Vec::from_iter((0..2000u64).map(|i| { let at=(i*7919%16384)*4096; let s=Instant::now();
          if op.starts_with("read") {f.read_exact_at(&mut p.0,at).unwrap()} else {f.write_all_at(&p.0,at).unwrap()}; s.elapsed()}));
        t.sort(); println!("{n} {op} p50 {:?} p99 {:?}", t[1000], t[1980]);
    }}
    let pid = host.process(crate::host::Process::Server).await;
    let rss = |pid: nix::unistd::Pid| println!("{:?}", std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap().lines().filter(|l| l.starts_with("Rss")||l.starts_with("Thr")).collect::<Vec<_>>());
    rss(pid); rss(host.process(crate::host::Process::Holder).await);
    for i in 0..100 { host.disk(&format!("v{i}"), &coppice_storage::ImageRef::zeros(64<<20)).await.write_all_at(&p.0,0).unwrap(); }
    rss(pid);
    let s=Instant::now(); host.upgrade().await.unwrap(); println!("upgrade {:?}", s.elapsed());
}
