//! The loop, on a thread, with the test in the worker's place.

use std::{fs, os::fd::OwnedFd, os::unix::net::UnixStream, thread};

use coppice_proto::{
    agent::PathRequest,
    disks::{DiffPage, DiffRequest},
};

use super::*;
use crate::testing::TestDisk;

struct Worker {
    socket: UnixStream,
    images: Vec<Vec<u8>>,
    reads: usize,
}

impl Worker {
    fn start(images: Vec<Vec<u8>>) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        let connection = Connection::new(OwnedFd::from(theirs).into()).unwrap();
        thread::spawn(|| connection.serve());
        let worker = Self { socket, images, reads: 0 };
        let sizes = worker.images.iter().map(|image| image.len() as u64);
        worker.send(Tag::Sizes, &wire::encode_numbers(sizes));
        worker
    }

    fn send(&self, tag: Tag, payload: &[u8]) {
        (&self.socket).write_all(&[&tag.header(payload.len())[..], payload].concat()).unwrap();
    }

    fn call<T: Message + Default>(
        &mut self,
        method: &str,
        request: &impl Message,
    ) -> Result<Vec<T>, String> {
        self.send(Tag::Call, &[method.as_bytes(), b"\n", &request.encode_to_vec()].concat());
        let mut messages = Vec::new();
        loop {
            let mut header = [0; HEADER_BYTES];
            self.socket.read_exact(&mut header).unwrap();
            let (tag, len) = Tag::parse(header).unwrap();
            let mut payload = vec![0; len];
            self.socket.read_exact(&mut payload).unwrap();
            match tag {
                Tag::Read => {
                    let ReadRequest { image, offset, len } = ReadRequest::parse(&payload).unwrap();
                    let image = &self.images[usize::from(image)];
                    let rest = image.get(usize::try_from(offset).unwrap()..).unwrap_or_default();
                    self.send(Tag::Bytes, &rest[..rest.len().min(len as usize)]);
                    self.reads += 1;
                }
                Tag::Compare => {
                    self.send(Tag::Bytes, &wire::encode_numbers([0, self.images[0].len() as u64]))
                }
                Tag::Message => messages.push(T::decode(&payload[..]).unwrap()),
                Tag::Done => return Ok(messages),
                Tag::Failed => return Err(String::from_utf8(payload).unwrap()),
                other => panic!("the reader sent {other:?}"),
            }
        }
    }

    fn read(&mut self, path: &str) -> Result<Vec<u8>, String> {
        let request = PathRequest { path: path.into(), ..PathRequest::default() };
        Ok(self.call::<Data>("ReadFile", &request)?.into_iter().flat_map(|it| it.bytes).collect())
    }
}

#[test]
fn a_reader_outlasts_a_failed_call_and_keeps_its_cache() {
    let content = Vec::from_iter((0..=250).cycle().take(3 << 20));
    let disk = TestDisk::new("", |root| fs::write(root.join("file"), &content).unwrap());
    let mut worker = Worker::start(vec![disk.bytes()]);

    assert!(worker.read("/file").unwrap() == content);
    let first = std::mem::take(&mut worker.reads);
    assert!(worker.read("/missing").unwrap_err().starts_with("not_found\n"));
    let diff = worker.call::<DiffPage>("Diff", &DiffRequest::default());
    assert_eq!(diff.unwrap_err(), "invalid_request\nthe ticket does not allow Diff");
    assert!(worker.read("/file").unwrap() == content);
    assert!(worker.reads < first, "{} reads after {first}", worker.reads);
}

#[test]
fn a_pair_is_compared_from_the_first_to_the_second() {
    let from = TestDisk::new("", |_| {});
    let to = from.copy();
    to.debugfs("mkdir new");
    let mut worker = Worker::start(vec![from.bytes(), to.bytes()]);
    let pages = worker.call::<DiffPage>("Diff", &DiffRequest::default()).unwrap();
    let entries = pages[0].entries.iter().map(|it| (&*it.path, it.before.is_some()));
    assert_eq!(Vec::from_iter(entries), [("/new", false)]);
}

#[test]
fn an_image_with_no_filesystem_is_an_error() {
    for size in [0, 1 << 20] {
        let error = Worker::start(vec![vec![0; size]]).read("/file").unwrap_err();
        assert!(error.starts_with("disk_unreadable\n"), "{error}");
    }
}
