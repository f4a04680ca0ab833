//! Resolves a reference such as `NAME:TAG` to one version of a template.

use coppice_proto::{
    Code, Result,
    cluster::{DEFAULT_TAG, Size, SizeChoice, template_name},
};

use super::built_in;
use crate::{leader::validate, ledger::Ledger};

/// The version that a template reference currently points to.
pub struct Version {
    /// The key of the version's row in the ledger.
    pub name: String,
    pub is_built_in: bool,
    size: Size,
    min_disk_mib: u32,
}

impl Version {
    pub fn find(ledger: &Ledger, tenant: &str, reference: &str) -> Result<Self> {
        let bare = reference.strip_suffix(DEFAULT_TAG).and_then(|it| it.strip_suffix(':'));
        if let Some(&built_in::BuiltIn { name, size, min_disk_mib, .. }) =
            built_in::find(bare.unwrap_or(reference))
        {
            return Ok(Self { name: name.into(), is_built_in: true, size, min_disk_mib });
        }
        if built_in::find(template_name(reference)).is_some() {
            let message =
                format!("there is no {reference:.80}: a built-in template has no versions");
            return Err(Code::NotFound.because(message));
        }
        let build = ledger.version(tenant, reference)?;
        let (name, size) = (build.version_name(), build.info.size.unwrap_or_default());
        Ok(Self { name, is_built_in: false, size, min_disk_mib: size.disk_mib })
    }

    /// The chosen size, with the template's own for what was left out.
    pub fn size(&self, choice: Option<SizeChoice>) -> Result<Size> {
        let (size, min) = (validate::size(self.size, choice)?, self.min_disk_mib);
        if size.disk_mib < min {
            return Err(validate::invalid(format!(
                "disk_mib is {}, and must be at least the {min} of template {}",
                size.disk_mib,
                template_name(&self.name)
            )));
        }
        Ok(size)
    }
}
