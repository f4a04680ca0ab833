//! The files of `worker/recipes`, embedded in the binary.

use std::{fs, io, path::Path};

use anyhow::Context;
use coppice_proto::cluster::{BASE_TEMPLATE, E2B_BASE_TEMPLATE, INTERPRETER_TEMPLATE};

use super::kernel;

/// A script that makes something from Debian's packages, and all that it reads.
pub struct Recipe {
    pub name: &'static str,
    /// Paths and contents. The script comes first.
    files: &'static [(&'static str, &'static str)],
    /// Other inputs that change the result, and so its version.
    settings: &'static [&'static str],
}

macro_rules! files {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../../../recipes/", $path)))),*]
    };
}

pub const KERNEL: Recipe =
    Recipe { name: "kernel", files: files!["kernel.sh", "debian.sh"], settings: &kernel::MODULES };

/// Each of these scripts writes a file named `disk`.
pub const TEMPLATES: [Recipe; 3] = [
    Recipe {
        name: BASE_TEMPLATE,
        files: files!["base.sh", "system.sh", "debian.sh"],
        settings: &[],
    },
    Recipe {
        name: E2B_BASE_TEMPLATE,
        files: files!["e2bdev-base.sh", "system.sh", "debian.sh"],
        settings: &[],
    },
    Recipe {
        name: INTERPRETER_TEMPLATE,
        files: files![
            "interpreter.sh",
            "system.sh",
            "debian.sh",
            "code-interpreter.sh",
            "coppice_interpreter/__init__.py",
            "coppice_interpreter/__main__.py",
            "coppice_interpreter/contexts.py",
            "coppice_interpreter/execution.py",
            "coppice_interpreter/kernel.py",
            "coppice_interpreter/languages.py",
            "coppice_interpreter/lines.py",
            "coppice_interpreter/refusal.py",
            "coppice_interpreter/server.py",
            "coppice_interpreter/kernels/__init__.py",
            "coppice_interpreter/kernels/bash.py",
            "coppice_interpreter/kernels/cells.mjs",
            "coppice_interpreter/kernels/cells.sh",
            "coppice_interpreter/kernels/charts.py",
            "coppice_interpreter/kernels/formats.py",
            "coppice_interpreter/kernels/javascript.py",
            "coppice_interpreter/kernels/python.py",
            "coppice_interpreter/kernels/variables.py",
            "coppice_interpreter/kernels/warm_up.py",
            "coppice_interpreter/kernels/wrapper.py",
        ],
        settings: &[],
    },
];

impl Recipe {
    pub fn of(template: &str) -> anyhow::Result<&'static Self> {
        TEMPLATES.iter().find(|recipe| recipe.name == template).with_context(|| {
            let known = TEMPLATES.map(|recipe| recipe.name).join(", ");
            format!("`{template:.80}` is not built in here; these are: {known}")
        })
    }

    pub fn version(&self) -> String {
        let all = format!("{:?}{:?}", self.files, self.settings);
        blake3::hash(all.as_bytes()).to_hex()[..12].to_owned()
    }

    pub fn script(&self) -> &'static str {
        self.files[0].0
    }

    pub fn write_to(&self, dir: &Path) -> io::Result<()> {
        self.files.iter().try_for_each(|(path, content)| {
            let path = dir.join(path);
            fs::create_dir_all(path.parent().unwrap_or(dir))?;
            fs::write(path, content)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_file_of_the_recipes_is_embedded() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("recipes");
        let (mut unread, mut found) = (vec![root.clone()], BTreeSet::new());
        while let Some(path) = unread.pop() {
            if path.is_file() {
                found.insert(path.strip_prefix(&root).unwrap().display().to_string());
            } else if !path.ends_with("__pycache__") {
                unread.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            }
        }
        let embedded = TEMPLATES.iter().chain([&KERNEL]).flat_map(|recipe| recipe.files);
        assert_eq!(found, embedded.map(|(path, _)| (*path).to_owned()).collect());
    }
}
