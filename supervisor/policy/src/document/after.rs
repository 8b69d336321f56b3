//! Reading `[[after]]`.

use toml::de::DeTable;

use super::Document;
use super::reader::{Reader, Value};
use crate::after::{Block, EFFECTS, Role, TRIGGERS};
use crate::{Error, Key, Origin};

const EXAMPLE: &str = "[[after]], then read = [\"data\"] and net.only = [\"api.example.com\"]";

/// Of a block with more triggers, its phrase names only these.
const MAX_NAMED: usize = 3;

impl Reader<'_> {
    pub(super) fn after(&mut self, value: &Value) -> Result<(), Error> {
        let wrong =
            |reader: &Self, value| reader.expected(value, "after", "a list of tables", EXAMPLE);
        for item in value.get_ref().as_array().ok_or_else(|| wrong(self, value))?.iter() {
            let table = item.get_ref().as_table().ok_or_else(|| wrong(self, item))?;
            let (origin, mut parts) = (self.origin(item.span()), Default::default());
            self.block_keys("", table, &mut parts)?;
            self.document.after.push(block(origin, parts)?);
        }
        Ok(())
    }

    /// `parts` are the triggers and the effects.
    fn block_keys(
        &self,
        prefix: &str,
        table: &DeTable,
        parts: &mut [Document; 2],
    ) -> Result<(), Error> {
        for (key, value) in table {
            let (name, origin) = (format!("{prefix}{}", key.get_ref()), self.origin(key.span()));
            let find = |known: &[(&str, Key)]| known.iter().find(|it| it.0 == name).map(|it| it.1);
            match (find(&TRIGGERS), find(&EFFECTS), value.get_ref().as_table()) {
                (_, _, Some(section)) if prefix.is_empty() => {
                    self.block_keys(&format!("{name}."), section, parts)?
                }
                (Some(key), ..) => parts[0].merge(self.rules(key, &name, origin, value)?),
                (_, Some(key), _) => parts[1].merge(self.rules(key, &name, origin, value)?),
                _ => {
                    let known: Vec<_> = TRIGGERS.iter().chain(&EFFECTS).map(|it| it.0).collect();
                    let help = format!("a block only narrows; its keys are: {}", known.join(", "));
                    return Err(Error::new(format!("unknown key `after.{name}`"))
                        .help(help)
                        .at(&origin));
                }
            }
        }
        Ok(())
    }
}

fn block(origin: Origin, [mut triggers, mut effects]: [Document; 2]) -> Result<Block, Error> {
    triggers.rules.iter_mut().for_each(|rule| rule.role = Some(Role::Trigger));
    let named: Vec<_> = triggers
        .rules
        .iter()
        .filter(|it| !it.negated)
        .map(|it| it.to_string().replacen("after.", "", 1))
        .collect();
    if named.is_empty() || effects.lists.is_empty() {
        let error = Error::new("`[[after]]` needs a trigger, and rules that then apply");
        return Err(error.help(format!("for example: {EXAMPLE}")).at(&origin));
    }
    let more = if named.len() > MAX_NAMED { " or others" } else { "" };
    let phrase = format!("after {}{more}", named[..named.len().min(MAX_NAMED)].join(" or "));
    effects.rules.iter_mut().for_each(|rule| rule.role = Some(Role::Effect(phrase.clone())));
    Ok(Block { origin, phrase, triggers, effects })
}
