//! Gives a build the logins that `docker login` saved, for the registries that it pulls from.

use std::{collections::BTreeSet, env, path::PathBuf};

use coppice_client::api::BuildTemplate;
use coppice_image::{DockerConfig, Recipe, Source, registry_name, registry_of};

use crate::output;

/// A login that cannot be read is reported and left out, since the image may well be public.
pub async fn add_to(request: &mut BuildTemplate) {
    let Some(path) = config_path().filter(|path| path.exists()) else { return };
    let registries = registries_without_login(request);
    if registries.is_empty() {
        return;
    }
    let config = match DockerConfig::read(&path) {
        Ok(config) => config,
        Err(error) => return output::note(format_args!("Docker's logins are left out: {error}")),
    };
    for name in registries {
        match config.login(&name).await {
            Ok(None) => {}
            Ok(Some(login)) => {
                output::note(format_args!("the build uses your Docker login for {name}"));
                let registry = request.registries.entry(name).or_default();
                registry.username = Some(login.username);
                registry.password = Some(login.password);
            }
            Err(error) => output::note(format_args!("the login for {name} is left out: {error}")),
        }
    }
}

fn config_path() -> Option<PathBuf> {
    let given = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    Some(given.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json"))
}

fn registries_without_login(request: &BuildTemplate) -> BTreeSet<String> {
    let mut registries: BTreeSet<_> =
        images(request).iter().filter_map(|image| registry_of(image).ok()).collect();
    for (name, _) in request.registries.iter().filter(|(_, given)| given.username.is_some()) {
        registries.remove(&registry_name(name));
    }
    registries
}

fn images(request: &BuildTemplate) -> Vec<String> {
    let Some(text) = &request.dockerfile else {
        // With an archive, the name only selects one of the archive's images.
        return Vec::from_iter(request.image.clone().filter(|_| request.archive.is_none()));
    };
    let recipe =
        Recipe::dockerfile(text.as_bytes(), request.args.clone(), request.target.as_deref());
    let images = recipe.iter().flat_map(Recipe::sources).filter_map(|source| match source {
        Source::Image(name) => Some(name.clone()),
        Source::Template(_) => None,
    });
    images.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_sought_only_for_what_the_build_pulls() {
        let wanted = |request: &BuildTemplate| Vec::from_iter(registries_without_login(request));
        let mut request = BuildTemplate::default();
        let text = "FROM unused.test/a\nFROM debian\nCOPY --from=r.test:5000/b /b /b\n";
        request.dockerfile = Some(text.into());
        assert_eq!(wanted(&request), ["docker.io", "r.test:5000"]);
        request.registries.entry("r.test:5000".into()).or_default().plain_http = true;
        request.registries.entry("index.docker.io".into()).or_default().username = Some("a".into());
        assert_eq!(wanted(&request), ["r.test:5000"]);

        (request.dockerfile, request.image) = (None, Some("ghcr.io/acme/app".into()));
        assert_eq!(wanted(&request), ["ghcr.io"]);
        request.archive = Some("file".into());
        assert!(wanted(&request).is_empty());
    }
}
