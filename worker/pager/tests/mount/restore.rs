//! The calls that read ahead of a restored guest.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    process::Command,
};

use coppice_pager::Error;
use coppice_storage::ImageRef;

use crate::{MIB, host::Host, until, vmm::Vmm};

const RANGES: [Range<usize>; 3] = [3 * MIB..3 * MIB + 8192, 4096..2 * MIB, 4 * MIB - 4096..4 * MIB];

fn ranges() -> [Range<u64>; 3] {
    RANGES.map(|range| range.start as u64..range.end as u64)
}

pub async fn a_copy_holds_its_ranges_end_to_end_or_fails(host: Host) {
    let (image, bytes) = host.image(4 * MIB).await;
    let (keys, path) = (host.request("a", None, &image).keys, host.path("copy"));
    File::create(&path).unwrap();
    let beyond = [0..4096, 4 << 20..5 << 20];
    assert!(matches!(host.pager.copy(&image, &keys, &beyond, &path).await, Err(Error::Invalid(_))));
    assert!(matches!(host.pager.copy(&image, &[], &ranges(), &path).await, Err(Error::Failed(_))));

    host.pager.copy(&image, &keys, &ranges(), &path).await.unwrap();
    assert!(fs::read(path).unwrap() == RANGES.map(|range| &bytes[range]).concat());
}

pub async fn pushed_pages_are_in_the_page_cache_before_any_read(host: Host) {
    let (image, bytes) = host.image(4 * MIB).await;
    let path = host.memory("a", &image).await;
    let cached_bytes = || {
        let mut fincore = Command::new("fincore");
        let output = fincore.args(["--bytes", "--noheadings", "--output=RES"]).arg(&path).output();
        String::from_utf8(output.unwrap().stdout).unwrap().trim().parse::<usize>().unwrap()
    };
    assert_eq!(cached_bytes(), 0);
    host.pager.prefetch("a", &ranges(), &[]).await.unwrap();
    until(async || cached_bytes() == RANGES.iter().map(Range::len).sum::<usize>()).await;
    Vmm::start(&path).check(0..4 * MIB, &bytes).await;
}

pub async fn a_disks_first_reads_are_reported_once(host: Host) {
    let disk = host.disk("a", &ImageRef::zeros(4 << 20)).await;
    for offset in [1 << 20, 0, 4096] {
        disk.read_exact_at(&mut [0; 4096], offset).unwrap();
    }
    let first = host.pager.first_reads("a").await.unwrap();
    assert_eq!(first, [1 << 20..(1 << 20) + 4096, 0..8192]);
    disk.read_exact_at(&mut [0; 4096], 2 << 20).unwrap();
    assert_eq!(host.pager.first_reads("a").await.unwrap(), []);
}
