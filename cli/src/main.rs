//! The `coppice` binary.

mod atomic_file;
mod client;
mod connection;
mod host;
mod mcp_limits;
mod output;
mod progress;
mod units;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Self-hosted sandboxes for AI agents
#[derive(Parser)]
#[command(name = "coppice", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Host(Box<host::Command>),
    #[command(flatten)]
    Client(Box<client::Command>),
    /// Measure a cluster's capacity, and size a fleet from the results
    #[command(subcommand)]
    Loadtest(Box<client::loadtest::Command>),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let failure = client::failure_status(std::env::args_os().nth(1).as_deref());
    let arguments =
        match host::config_file::expand_arguments(Cli::command(), std::env::args_os().collect()) {
            Ok(arguments) => arguments,
            Err(error) => return output::report(&error, 2),
        };
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() => {
            let _ = error.print();
            return failure.unwrap_or(2).into();
        }
        Err(help) => help.exit(),
    };
    let outcome = match cli.command {
        Command::Host(command) => command.run(),
        Command::Client(command) => command.run(),
        Command::Loadtest(command) => command.run(),
        Command::Completions { shell } => completions(shell),
    };
    outcome.unwrap_or_else(|error| output::report(&error, failure.unwrap_or(1)))
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "coppice", &mut script);
    output::write(&script)?;
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parses(line: &str) -> bool {
        Cli::try_parse_from(["coppice"].into_iter().chain(line.split(' '))).is_ok()
    }

    #[test]
    fn the_manuals_forms_parse() {
        Cli::command().debug_assert();
        for line in [
            "run --memory 2G -e A=1 --timeout 5m -it -- ls -l",
            "exec box --detach -- sleep 9",
            "update box --ttl never --remove-label a",
            "snapshot box --name clean",
            "snapshot export clean disk.img",
            "rm a b",
            "rm --label a=b --state paused",
            "resume box --disk-only --vcpus 2",
            "cp - box:file",
            "run --allow pypi.org --deny 10.0.0.0/8 -- true",
            "network set box --allow a.test --basic-auth a.test=me:${secret.T}",
            "secret set T --host a.test --file token",
            "logs box --network --json",
            "create --snapshot box@7^ --timeline 50 --history 7d",
            "run --timeline 1 --history 1h -- make",
            "update box --timeline off --history off",
            "diff box@last --from clean --path /work -x target -x *.pyc --patch",
            "undo box -n 2",
            "snapshot box@7 --name good",
            "file cat box@7 /etc/passwd",
            "logs box cm1 --history",
            "console box --no-open",
            "share box --terminal --ttl 2h",
            "ls --search web",
        ] {
            assert!(parses(line), "{line}");
        }
    }

    #[test]
    fn incomplete_and_contradictory_forms_are_refused() {
        for line in [
            "rm",
            "rm a --state paused",
            "run",
            "snapshot",
            "resume box --vcpus 2",
            "diff box --patch --json",
            "diff box@first",
            "create --history never",
            "share box --list --terminal",
        ] {
            assert!(!parses(line), "{line}");
        }
    }
}
