//! What every operation of the API has in common.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result};

pub const API_ROOT: &str = "/api/v1";
const PATH_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

words! {
    pub enum Method {
        Get = "GET",
        Post = "POST",
        Put = "PUT",
        Patch = "PATCH",
        Delete = "DELETE",
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// The GraphQL field, and the operation's id in OpenAPI.
    pub name: &'static str,
    pub method: Method,
    pub path: &'static str,
    /// What the audit log calls it.
    pub action: &'static str,
}

pub trait Operation: Serialize + DeserializeOwned + JsonSchema + Send + 'static {
    type Output: Serialize + DeserializeOwned + JsonSchema + Send + 'static;
    const ROUTE: Route;
}

/// One page of a list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "{T}Page")]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The `cursor` of the next page, or null on the last.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// The page that `items` begins. An item past `size` shows that there is another page.
    pub fn cut(items: impl IntoIterator<Item = T>, size: usize, cursor: impl Fn(&T) -> String) -> Self {
        let mut items: Vec<T> = items.into_iter().take(size + 1).collect();
        let has_more = items.len() > size;
        items.truncate(size);
        Self { next: items.last().filter(|_| has_more).map(cursor), items }
    }

    /// A page of a list that is held in memory, in the order of `key`.
    pub fn of(
        mut items: Vec<T>,
        cursor: Option<String>,
        limit: Option<u32>,
        key: impl Fn(&T) -> String,
    ) -> Result<Self> {
        items.sort_by_cached_key(&key);
        let start = cursor.map_or(0, |cursor| items.partition_point(|item| key(item) <= cursor));
        Ok(Self::cut(items.drain(start..), page_size(limit)?, key))
    }

    pub fn map<U>(self, convert: impl FnMut(T) -> U) -> Page<U> {
        Page { items: self.items.into_iter().map(convert).collect(), next: self.next }
    }
}

pub fn page_size(limit: Option<u32>) -> Result<usize> {
    match limit.unwrap_or(100) {
        size @ 1..=1000 => Ok(size as usize),
        size => Err(Error::invalid(format!("`limit` must be from 1 to 1000, not {size}"))),
    }
}

#[derive(Clone, PartialEq)]
pub struct HttpRequest {
    pub method: Method,
    pub path_and_query: String,
    pub idempotency_key: Option<String>,
    pub body: Option<String>,
}

/// How a client sends an operation over REST. `reason` goes into the audit entry of a change.
pub fn http_request<O: Operation>(operation: &O, reason: Option<&str>) -> HttpRequest {
    let Ok(Value::Object(fields)) = serde_json::to_value(operation) else {
        unreachable!("operations are structs")
    };
    let method = O::ROUTE.method;
    let mut path = format!("{API_ROOT}{}", O::ROUTE.path);
    let mut query = form_urlencoded::Serializer::new(String::new());
    let (mut idempotency_key, mut body) = (None, None);
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let placeholder = format!("{{{name}}}");
        match name.as_str() {
            "input" => body = Some(text),
            "idempotency_key" => idempotency_key = Some(text),
            _ if path.contains(&placeholder) => {
                path = path.replace(&placeholder, &utf8_percent_encode(&text, PATH_SEGMENT).to_string())
            }
            _ => _ = query.append_pair(&name, &text),
        }
    }
    query.extend_pairs(reason.filter(|_| method != Method::Get).map(|reason| ("reason", reason)));
    let query = query.finish();
    HttpRequest {
        method,
        path_and_query: if query.is_empty() { path } else { format!("{path}?{query}") },
        idempotency_key,
        body,
    }
}
