//! The typed parameters of a queue or a module.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::names::{self, shorten};
use crate::{Error, Result};

words! {
    pub enum ParamType {
        String = "string",
        Integer = "integer",
        Number = "number",
        Boolean = "boolean",
    }
}

files! {
    pub struct ParamSpec {
        pub r#type: Option<ParamType>,
        /// Without one, the parameter is required.
        pub default: Option<Value>,
        /// The only values that it may have.
        pub choices: Option<Vec<Value>>,
        pub description: Option<String>,
    }
}

/// Every parameter as text, from `given` or else its default. `whose` names their owner in an error.
pub fn fill(
    whose: &str,
    declared: &Option<BTreeMap<String, ParamSpec>>,
    given: &BTreeMap<String, Value>,
) -> Result<BTreeMap<String, String>> {
    let nothing = BTreeMap::new();
    let declared = declared.as_ref().unwrap_or(&nothing);
    if let Some(unknown) = given.keys().find(|name| !declared.contains_key(*name)) {
        let known = Some(names::some_of(declared.keys(), 20))
            .filter(|known| !known.is_empty())
            .unwrap_or("none".into());
        return Err(Error::invalid(format!(
            "{whose} has no parameter `{}`; it has {known}",
            shorten(unknown, 80)
        )));
    }
    let value = |(name, param): (&String, &ParamSpec)| {
        let value = given.get(name).or(param.default.as_ref());
        let value = value.ok_or_else(|| Error::invalid(format!("the parameter `{name}` needs a value")))?;
        Ok((name.clone(), param.accept(name, value)?))
    };
    declared.iter().map(value).collect()
}

impl ParamSpec {
    pub fn check(&self, name: &str) -> Result<()> {
        names::parameter(name)?;
        if ["command", "script"].contains(&name.to_lowercase().as_str()) {
            return Err(Error::invalid(format!(
                "a parameter cannot be named `{name}`: its value would be run"
            )));
        }
        self.choices
            .iter()
            .flatten()
            .chain(&self.default)
            .try_for_each(|value| self.accept(name, value).map(drop))
    }

    /// Text serves for any type, since a command line has nothing else.
    fn text(&self, value: &Value) -> Option<String> {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        match self.r#type.unwrap_or_default() {
            ParamType::String => value.as_str().map(Into::into),
            ParamType::Integer => text.parse::<i64>().ok().map(|integer| integer.to_string()),
            ParamType::Number => text.parse::<serde_json::Number>().ok().map(|_| text),
            ParamType::Boolean => text.to_lowercase().parse::<bool>().ok().map(|truth| truth.to_string()),
        }
    }

    /// Its errors leave the value out, since they are logged and it may be a secret.
    fn accept(&self, name: &str, value: &Value) -> Result<String> {
        let text = self.text(value).ok_or_else(|| {
            let wanted = match self.r#type.unwrap_or_default() {
                ParamType::String => "text; put it in quotes, or give the parameter a `type`",
                ParamType::Integer => "a whole number",
                ParamType::Number => "a number",
                ParamType::Boolean => "true or false",
            };
            Error::invalid(format!("the parameter `{name}` takes {wanted}"))
        })?;
        let choices: Option<Vec<String>> = self
            .choices
            .as_ref()
            .map(|choices| choices.iter().filter_map(|choice| self.text(choice)).collect());
        match choices.filter(|choices| !choices.contains(&text)) {
            Some(choices) => Err(Error::invalid(format!(
                "the parameter `{name}` takes one of: {}",
                names::some_of(choices, 20)
            ))),
            None => Ok(text),
        }
    }
}
