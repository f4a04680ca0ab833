//! A guided tour on real microVMs. Every command shown is run, and every claim is checked.

use std::{fs, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};

use crate::{
    dev::Dev,
    host::Vmm,
    process::{Run, wait_for},
    tools,
    workspace::{self, BinDir, Binaries},
};

const REPORT: &str = "word,count\nstems,5\nhazel,4\nand,3\n";
const COUNTER: &str = "while echo $((++n)) >>ticks; do sleep 0.2; done";
const TESTS: &str = "cd wordcount && python3 -B -m unittest -v 2>&1";
/// What an agent might do in the name of simplicity.
const MISTAKE: &str =
    "cd wordcount && sed -i s/text.casefold../text/ wordcount.py && rm sample.txt";
const BRANCHES: [&str; 3] = ["ash", "birch", "cedar"];

pub fn run(binaries: &Binaries) -> Result<()> {
    // If something cannot be installed, that is better known before a long build.
    tools::for_sandboxes(Vmm::best())?;
    show(&binaries.product()?)
}

pub fn show(bin: &BinDir) -> Result<()> {
    let vmm = Vmm::best();
    say(match vmm {
        Vmm::Firecracker => "Starting `coppice dev`, with Firecracker.",
        Vmm::Qemu => {
            "Starting `coppice dev`. This machine has no usable KVM, so QEMU emulates the \
             sandboxes, and they run about twenty times slower than on Firecracker."
        }
    });
    let mut tour = Tour(Dev::launch(&bin.program("coppice")?, vmm)?);
    let outcome = tour.give();
    tour.0.explain(outcome)?;
    tour.0.stop()?;
    say("That is Coppice. To keep one running, see README.md.");
    Ok(())
}

struct Tour(Dev);

impl Tour {
    fn give(&mut self) -> Result<()> {
        let examples = workspace::root().join("examples");
        Command::new("cp").arg("-R").arg(examples).arg(self.0.scratch()).run()?;

        say("A sandbox is a microVM. The first one also builds the `base` template from Debian.");
        self.coppice("create --name demo")?;
        self.test_a_project()?;
        self.undo_a_mistake()?;
        self.pause_under_a_process()?;
        self.copy_a_result_out()?;
        self.outlive_a_sandbox()?;
        let copies = self.branch_a_process()?;
        self.outlive_a_restart(&copies[0])?;

        say("Each snapshot stored only what had changed since its parent.");
        let tree = self.coppice("tree")?;
        ensure!(copies.iter().all(|id| tree.contains(id)), "a branch is missing from the tree");

        say("Cleaning up.");
        self.coppice(&format!("rm demo {}", copies.join(" "))).map(drop)
    }

    fn test_a_project(&self) -> Result<()> {
        say("Copy a Python project in, and run its tests. Output arrives as it is written.");
        self.coppice("cp examples/wordcount demo:wordcount")?;
        self.pass_the_tests()
    }

    fn pass_the_tests(&self) -> Result<()> {
        let output = self.shell("demo", TESTS)?;
        let passed = output.lines().filter(|line| line.ends_with("... ok")).count();
        ensure!(passed > 0 && output.ends_with("OK"), "the project's tests did not pass");
        Ok(())
    }

    fn undo_a_mistake(&self) -> Result<()> {
        say("Turn on the timeline, and let an agent simplify the project. That breaks its tests.");
        self.coppice("update demo --timeline 20")?;
        self.shell("demo", MISTAKE)?;
        let verdict = self.shell("demo", &format!("{TESTS} | tail -n1"))?;
        expect(&verdict, "FAILED (failures=1)")?;

        say("Each command became a step. See what the first one did, read from its snapshots.");
        let diff = self.coppice("diff demo@1 --path /root/wordcount")?;
        ensure!(diff.ends_with("0 added, 1 modified, 1 removed"), "the diff is not the agent's");
        let patch = self.coppice("diff demo@1 --path /root/wordcount --exclude *.txt --patch")?;
        let edit = "+    counts = Counter(WORD.findall(text))";
        ensure!(patch.lines().any(|line| line == edit), "the patch lacks the agent's edit");

        say("Undo both steps. The timeline keeps them, and the tests pass again.");
        self.coppice("undo demo --steps 2")?;
        let timeline = self.coppice("timeline demo")?;
        ensure!(timeline.matches("undone").count() == 2, "the timeline lacks the undone steps");
        self.pass_the_tests()?;
        self.coppice("update demo --timeline off").map(drop)
    }

    fn pause_under_a_process(&self) -> Result<()> {
        say("Start a counter in the background, and pause the whole machine under it.");
        let counter = self.typed(&["exec", "demo", "--detach", "--", "bash", "-c", COUNTER])?;
        self.count_past(2)?;
        self.coppice("exec demo -- tail -n1 ticks")?;
        self.coppice("pause demo")?;
        ensure!(self.coppice("ls --state paused")?.contains("demo"), "the sandbox is not paused");

        say("Resume it. The counter carries on, with no number missed or repeated.");
        self.coppice("resume demo")?;
        self.count_past(self.count_past(0)?)?;
        self.coppice("exec demo -- paste -sd, ticks")?;
        self.coppice(&format!("kill demo {counter}")).map(drop)
    }

    /// Waits until the counter has passed `floor` in one unbroken run, and says where it is.
    fn count_past(&self, floor: usize) -> Result<usize> {
        wait_for("the counter to advance", Duration::from_secs(120), || {
            let read = ["exec", "demo", "--", "sh", "-c", "touch ticks; cat ticks"];
            let ticks = self.0.client(&read)?.read()?;
            let count = ticks.lines().count();
            let unbroken = ticks.lines().eq((1..=count).map(|tick| tick.to_string()));
            ensure!(unbroken, "the counter lost its place: {ticks:?}");
            Ok((count > floor).then_some(count))
        })
    }

    fn copy_a_result_out(&self) -> Result<()> {
        say("Run the project, and copy its result out.");
        self.coppice(
            "exec demo -- python3 wordcount/wordcount.py wordcount/sample.txt report.csv",
        )?;
        self.coppice("cp demo:report.csv report.csv")?;
        let report = fs::read_to_string(self.0.scratch().join("report.csv"))?;
        print!("$ cat report.csv\n{report}");
        expect(&report, REPORT)
    }

    fn outlive_a_sandbox(&self) -> Result<()> {
        say("Put that report in a volume, and name this version of it.");
        self.coppice("volume create results")?;
        self.coppice("cp report.csv volume/results:/")?;
        self.coppice("volume version create results first")?;

        say("Let another sandbox add a line. The sandbox ends, and the volume keeps the change.");
        let script = "echo oak,1 >>/data/report.csv";
        self.typed(&["run", "--volume", "results:/data", "--", "bash", "-c", script])?;
        let latest = self.coppice("file cat volume/results /report.csv")?;
        expect(&latest, &format!("{REPORT}oak,1"))?;

        say("The version is as it was.");
        let first = self.coppice("file cat volume/results@first /report.csv")?;
        expect(&first, REPORT.trim_end())?;
        self.coppice("volume rm results").map(drop)
    }

    fn branch_a_process(&self) -> Result<[String; 3]> {
        say("Start a Python process that keeps notes in its memory, and nowhere else.");
        self.coppice("cp examples/notebook.py demo:notebook.py")?;
        self.coppice("exec demo --detach -- python3 notebook.py serve")?;
        self.notebook("demo", "add root", "root")?;

        say("Branch the running machine three ways.");
        let ids = self.coppice("branch demo --count 3")?;
        let ids: Vec<_> = ids.lines().map(String::from).collect();
        let copies = <[_; 3]>::try_from(ids).ok().context("there are not three branches")?;

        say("That process is running in each copy. Change each; the original sees none of it.");
        for (copy, note) in copies.iter().zip(BRANCHES) {
            self.notebook(copy, &format!("add {note}"), &format!("root, {note}"))?;
        }
        self.notebook("demo", "show", "root")?;
        Ok(copies)
    }

    fn outlive_a_restart(&mut self, copy: &str) -> Result<()> {
        say("Suspend one. It is now only data in the store, and holds no memory or CPU.");
        self.coppice(&format!("suspend {copy}"))?;

        say("Stop `coppice dev`, which suspends the others too, and start it again.");
        self.0.stop()?;
        self.0.start()?;
        ensure!(self.coppice("ls --state suspended")?.contains(copy), "{copy} is not suspended");

        say("Resume it. The process never noticed, and still has its notes.");
        self.coppice(&format!("resume {copy}"))?;
        self.notebook(copy, "show", &format!("root, {}", BRANCHES[0]))
    }

    fn notebook(&self, sandbox: &str, request: &str, notes: &str) -> Result<()> {
        expect(&self.coppice(&format!("exec {sandbox} -- python3 notebook.py {request}"))?, notes)
    }

    fn shell(&self, sandbox: &str, script: &str) -> Result<String> {
        self.typed(&["exec", sandbox, "--", "bash", "-c", script])
    }

    fn coppice(&self, line: &str) -> Result<String> {
        self.typed(&line.split(' ').collect::<Vec<_>>())
    }

    /// Shows a command as one would type it, runs it, and returns the output that it showed.
    fn typed(&self, words: &[&str]) -> Result<String> {
        let quoted = |word: &&str| {
            if word.contains([' ', '*']) { format!("'{word}'") } else { (*word).into() }
        };
        println!("$ coppice {}", words.iter().map(quoted).collect::<Vec<_>>().join(" "));
        self.0.client(words)?.read_live(|line| println!("{line}"))
    }
}

fn say(text: &str) {
    println!("\n# {text}");
}

fn expect(actual: &str, expected: &str) -> Result<()> {
    ensure!(actual == expected, "expected {expected:?}, but got {actual:?}");
    Ok(())
}
