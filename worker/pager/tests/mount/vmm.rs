//! A process that maps a memory file as a VMM does, and touches the parts that it is told to.

use std::{
    env,
    fs::File,
    io,
    ops::Range,
    path::Path,
    process::{ExitCode, Stdio},
};

use nix::sys::mman::{MapFlags, ProtFlags, mmap};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout, Command},
};
use xxhash_rust::xxh3::xxh3_64;

pub struct Vmm {
    pub process: Child,
    digests: Lines<BufReader<ChildStdout>>,
}

impl Vmm {
    pub fn start(memory: &Path) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.arg("--as-vmm").arg(memory).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.kill_on_drop(true).spawn().unwrap();
        let digests = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { process, digests }
    }

    /// Has it read a range and then overwrite its own copy.
    pub async fn touch(&mut self, range: Range<usize>) {
        let order = format!("{} {}\n", range.start, range.end);
        self.process.stdin.as_mut().unwrap().write_all(order.as_bytes()).await.unwrap();
    }

    pub async fn assert_read(&mut self, bytes: &[u8]) {
        let digest = self.digests.next_line().await.unwrap().expect("the VMM died");
        assert_eq!(digest, xxh3_64(bytes).to_string(), "the VMM read wrong bytes");
    }

    pub async fn check(&mut self, range: Range<usize>, image: &[u8]) {
        self.touch(range.clone()).await;
        self.assert_read(&image[range]).await;
    }
}

pub fn run_as_vmm(memory: &Path) -> ExitCode {
    let file = File::options().read(true).write(true).open(memory).unwrap();
    let len = usize::try_from(file.metadata().unwrap().len()).unwrap();
    let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the mapping is new, private, `len` bytes long and never unmapped, and its file never
    // changes.
    let memory = unsafe {
        let start = mmap(None, len.try_into().unwrap(), access, MapFlags::MAP_PRIVATE, &file, 0);
        let start = start.unwrap();
        std::slice::from_raw_parts_mut(start.cast::<u8>().as_ptr(), len)
    };
    for order in io::stdin().lines().map(Result::unwrap) {
        let (start, end) = order.split_once(' ').unwrap();
        let part = &mut memory[start.parse().unwrap()..end.parse().unwrap()];
        let digest = xxh3_64(part);
        part.fill(0xee);
        println!("{digest}");
    }
    ExitCode::SUCCESS
}
