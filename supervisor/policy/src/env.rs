//! The `[env]` rules.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use crate::document::Document;
use crate::glob::Word;
use crate::secret::{Provider, Secret};
use crate::view::{BUNDLE, BUNDLE_VARIABLES, View};
use crate::{Context, Error, Key};

/// The command's whole environment, with a placeholder for each secret. An exposed one is read at launch.
pub(crate) fn compile(
    [own, ceiling]: [&Document; 2],
    secrets: &[Secret],
    view: &View,
    context: &Context,
) -> Result<BTreeMap<OsString, OsString>, Error> {
    let mut env = context.env.clone();
    retain_passed(&mut env, own)?;
    if ceiling.declared(Key::EnvPass).is_some() {
        retain_passed(&mut env, ceiling)?;
    }
    for secret in secrets {
        // However it is passed, and under whatever name.
        if let Provider::Variable(variable) = &secret.from
            && let Some(value) = context.var(variable)
        {
            env.retain(|_, passed| passed != value);
        }
    }
    if view.trusts_gateway() {
        env.extend(BUNDLE_VARIABLES.map(|name| (name.into(), BUNDLE.into())));
    }
    env.insert("HOME".into(), context.home.clone().into());
    env.insert("PWD".into(), view.cwd.clone().into());
    env.extend(own.set.iter().chain(&ceiling.set).map(|(name, value)| (name.into(), value.into())));
    if let Some(search) = env.get_mut(OsStr::new("PATH")).filter(|it| !it.is_empty()) {
        search.push(format!(":{}", crate::inside::DIRECTORY));
    }
    env.extend(
        secrets.iter().map(|secret| (secret.name.clone().into(), secret.placeholder().into())),
    );
    Ok(env)
}

fn retain_passed(env: &mut BTreeMap<OsString, OsString>, document: &Document) -> Result<(), Error> {
    let mut list = Vec::new();
    for rule in document.list(Key::EnvPass) {
        if rule.text.is_empty() || rule.text.contains(['=', '$']) {
            let error = Error::new("expected a variable's name, such as \"EDITOR\" or \"MYAPP_*\"");
            return Err(error
                .help("to give a value, use env.set = { NAME = \"value\" }")
                .at(&rule.origin));
        }
        list.push((Word::parse(&rule.text).map_err(|error| error.at(&rule.origin))?, rule.negated));
    }
    env.retain(|name, _| {
        let last = list.iter().rfind(|(word, _)| word.matches(name.as_encoded_bytes()));
        last.is_some_and(|(_, negated)| !negated)
    });
    Ok(())
}
