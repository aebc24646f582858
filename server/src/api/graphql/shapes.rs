//! The API's JSON Schemas as GraphQL types, and values carried from one form to the other.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use async_graphql::dynamic::{FieldValue, TypeRef};
use serde_json::Value;

use crate::service::CATALOGUE;

pub const LONG: &str = "Long";
pub const DATE_TIME: &str = "DateTime";
pub const JSON: &str = "JSON";

pub static DEFINITIONS: LazyLock<BTreeMap<String, Value>> =
    LazyLock::new(|| CATALOGUE.definitions().into_iter().collect());

#[derive(Clone)]
pub enum Shape {
    Scalar(&'static str),
    Enum(String),
    Object(String),
    List(Box<Shape>),
}

/// A field of an object, or an argument.
#[derive(Clone)]
pub struct Member {
    pub json_name: String,
    pub name: String,
    pub shape: Shape,
    pub is_required: bool,
    pub description: Option<String>,
}

pub fn members(object: &Value) -> Vec<Member> {
    let member = |(json_name, schema): (&String, &Value)| Member {
        json_name: json_name.clone(),
        name: match json_name.as_str() {
            "limit" => "first".into(),
            "cursor" => "after".into(),
            _ => camel_case(json_name),
        },
        shape: Shape::of(schema),
        is_required: object["required"]
            .as_array()
            .is_some_and(|names| names.contains(&json_name.as_str().into())),
        description: description(schema),
    };
    object["properties"].as_object().into_iter().flatten().map(member).collect()
}

pub fn description(schema: &Value) -> Option<String> {
    schema["description"].as_str().map(Into::into)
}

fn camel_case(snake_case: &str) -> String {
    let mut words = snake_case.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |name, word| name + &word[..1].to_uppercase() + &word[1..])
}

pub fn object_name(definition: &str, is_input: bool) -> String {
    match definition.strip_suffix("Page") {
        _ if is_input => format!("{definition}Input"),
        Some(item) => format!("{item}Connection"),
        None => definition.into(),
    }
}

impl Shape {
    pub fn of(schema: &Value) -> Self {
        let schema = schema["anyOf"].get(0).unwrap_or(schema);
        if let Some(name) = schema["$ref"].as_str().and_then(|path| path.rsplit('/').next()) {
            return if DEFINITIONS[name].get("enum").is_some() {
                Self::Enum(name.into())
            } else {
                Self::Object(name.into())
            };
        }
        match (schema["type"].get(0).unwrap_or(&schema["type"]).as_str(), schema["format"].as_str()) {
            (Some("string"), Some("date-time")) => Self::Scalar(DATE_TIME),
            (Some("string"), _) => Self::Scalar(TypeRef::STRING),
            (Some("integer"), Some("int64" | "uint64")) => Self::Scalar(LONG),
            (Some("integer"), _) => Self::Scalar(TypeRef::INT),
            (Some("boolean"), _) => Self::Scalar(TypeRef::BOOLEAN),
            (Some("array"), _) => Self::List(Self::of(&schema["items"]).into()),
            _ => Self::Scalar(JSON),
        }
    }

    pub fn type_ref(&self, is_input: bool, is_required: bool) -> TypeRef {
        let nullable = match self {
            Self::Scalar(name) => TypeRef::named(*name),
            Self::Enum(name) => TypeRef::named(name),
            Self::Object(name) => TypeRef::named(object_name(name, is_input)),
            Self::List(item) => TypeRef::List(item.type_ref(is_input, true).into()),
        };
        if is_required { TypeRef::NonNull(nullable.into()) } else { nullable }
    }

    /// An object stays JSON, for its own fields to read from.
    pub fn to_graphql<'a>(&self, value: &'a Value) -> Option<FieldValue<'a>> {
        Some(match self {
            _ if value.is_null() => return None,
            Self::Scalar(_) => FieldValue::value(async_graphql::Value::from_json(value.clone()).ok()?),
            Self::Enum(_) => FieldValue::value(value.as_str()?.to_uppercase()),
            Self::Object(_) => FieldValue::borrowed_any(value),
            Self::List(item) => {
                FieldValue::list(value.as_array()?.iter().filter_map(|value| item.to_graphql(value)))
            }
        })
    }

    pub fn to_json(&self, value: &async_graphql::Value) -> Value {
        use async_graphql::Value as Given;
        match (self, value) {
            (_, Given::Null) => Value::Null,
            (Self::List(item), Given::List(values)) => {
                values.iter().map(|value| item.to_json(value)).collect()
            }
            // GraphQL takes one value for a list of it.
            (Self::List(item), single) => vec![item.to_json(single)].into(),
            (Self::Enum(_), Given::Enum(name)) => name.to_lowercase().into(),
            (Self::Enum(_), Given::String(name)) => name.to_lowercase().into(),
            (Self::Object(name), Given::Object(fields)) => {
                to_json_object(&members(&DEFINITIONS[name]), fields)
            }
            (_, other) => other.clone().into_json().unwrap_or_default(),
        }
    }
}

pub fn to_json_object(
    members: &[Member],
    fields: &async_graphql::indexmap::IndexMap<async_graphql::Name, async_graphql::Value>,
) -> Value {
    let given = members.iter().filter_map(|member| {
        Some((member.json_name.clone(), member.shape.to_json(fields.get(member.name.as_str())?)))
    });
    Value::Object(given.collect())
}
