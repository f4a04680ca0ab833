//! Choosing a worker.

use coppice_proto::{
    Code, Error, Result,
    cluster::{Class, Hello, Size},
};

use super::{Leader, presence::Standing};
use crate::{
    ledger::{Ledger, Load, Misfit},
    stored::Placement,
};

pub struct Need<'a> {
    pub size: Size,
    /// Of the memory to be restored. A boot has none.
    pub class: Option<Class>,
    /// The placement that the new one replaces.
    pub leaving: Option<&'a Placement>,
}

struct Candidate {
    hello: Hello,
    standing: Standing,
    load: Load,
}

impl Leader {
    pub(super) fn place(&self, ledger: &Ledger, need: &Need) -> Result<Hello> {
        Ok(need.choose(&mut self.candidates(ledger, need))?.hello.clone())
    }

    /// Names a worker for each of `count` sandboxes, or for none.
    pub(super) fn place_many(
        &self,
        ledger: &Ledger,
        need: &Need,
        count: u32,
    ) -> Result<Vec<String>> {
        let mut candidates = self.candidates(ledger, need);
        (0..count).map(|_| Ok(need.choose(&mut candidates)?.hello.name.clone())).collect()
    }

    fn candidates(&self, ledger: &Ledger, need: &Need) -> Vec<Candidate> {
        let candidate = |hello: Hello| Candidate {
            standing: self.presence.standing(&hello.name),
            load: ledger.load_of(&hello.name, need.leaving),
            hello,
        };
        ledger.workers.all().map(|worker| candidate(worker.hello)).collect()
    }
}

impl Need<'_> {
    /// Takes room on the best candidate: one that attends, has the cache, and has the most free.
    fn choose<'c>(&self, candidates: &'c mut [Candidate]) -> Result<&'c Candidate> {
        let fit = |it: &Candidate| it.load.admits(&it.hello, self.size, self.class.as_ref());
        let rank = |it: &Candidate| {
            let stays = self.leaving.is_some_and(|leaving| leaving.worker == it.hello.name);
            (it.standing, stays, it.hello.memory_mib - it.load.memory_mib)
        };
        let fitting = (0..candidates.len()).filter(|&at| fit(&candidates[at]).is_ok());
        let Some(best) = fitting.max_by_key(|&at| rank(&candidates[at])) else {
            let misfits = candidates.iter().filter_map(|it| Some((fit(it).err()?, it)));
            return Err(self.refusal(misfits.max_by_key(|(misfit, _)| *misfit)));
        };
        let best = &mut candidates[best];
        if best.standing == Standing::Lost {
            let name = &best.hello.name;
            let message = format!("worker {name} is unreachable, and no other has room");
            return Err(Code::WorkerUnreachable.because(message));
        }
        best.load.add(self.size);
        Ok(best)
    }

    /// Explains by the worker that came nearest.
    fn refusal(&self, nearest: Option<(Misfit, &Candidate)>) -> Error {
        let Some((misfit, Candidate { hello, load, .. })) = nearest else {
            return Code::NoCapacity.because("no worker has joined the cluster yet");
        };
        let Size { vcpus, memory_mib, disk_mib } = self.size;
        let wanted = format!("vcpus {vcpus}, memory_mib {memory_mib} and disk_mib {disk_mib}");
        match misfit {
            Misfit::Class => Code::NoCompatibleWorker.because(format!(
                "no worker can restore memory of class {}; use disk_only to boot the disk afresh",
                self.class.clone().unwrap_or_default()
            )),
            Misfit::TooLarge => {
                let Size { vcpus, memory_mib, disk_mib } = hello.largest.unwrap_or_default();
                Code::NoCompatibleWorker.because(format!(
                    "no worker takes a sandbox with {wanted}; the limits of {} are vcpus {vcpus}, \
                     memory_mib {memory_mib} and disk_mib {disk_mib}",
                    hello.name
                ))
            }
            Misfit::Full => Code::NoCapacity.because(format!(
                "no worker has room for a sandbox with {wanted}: {} has {} MiB of memory and \
                 {} MiB of disk left; delete or suspend other sandboxes",
                hello.name,
                hello.memory_mib.saturating_sub(load.memory_mib),
                hello.disk_mib.saturating_sub(load.disk_mib),
            )),
        }
    }
}
