//! The OpenAPI document, made from the catalogue.

use drover_model::audit::ExportAudit;
use drover_model::files::UploadFile;
use drover_model::jobs::GetOutput;
use drover_model::{API_ROOT, Operation, Problem};
use serde_json::{Map, Value, json};

use super::rest::{Place, place};
use crate::service::{CATALOGUE, Endpoint};

const DESCRIPTION: &str = "Runs work on a fleet of machines and keeps the record of it. \
    Errors are RFC 9457 problem documents. Lists take `cursor` and `limit`, which is at most 1,000.";

pub fn document() -> Value {
    let mut paths = json!({});
    for endpoint in &CATALOGUE.endpoints {
        paths[endpoint.route.path][endpoint.route.method.as_str().to_lowercase()] = operation(endpoint);
    }
    let problem = json!({"description": "It was refused, or it failed.", "content": {"application/problem+json": {"schema": CATALOGUE.schema_of::<Problem>()}}});
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Drover", "version": "1", "description": DESCRIPTION, "license": {"name": "Apache-2.0", "identifier": "Apache-2.0"}},
        "servers": [{"url": API_ROOT}],
        "security": [{"bearer": []}],
        "paths": paths,
        "components": {
            "schemas": CATALOGUE.definitions(),
            "responses": {"Problem": problem},
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer", "description": "An API token, or a session's JWT."}},
        },
    })
}

/// An argument that is left out is simply absent; only JSON has null.
fn without_null(mut schema: Value) -> Value {
    if let Some(first) = schema["anyOf"].get(0) {
        return first.clone();
    }
    if let Some(first) = schema["type"].get(0).cloned() {
        schema["type"] = first;
    }
    schema.as_object_mut().map(|fields| fields.remove("description"));
    schema
}

fn operation(endpoint: &Endpoint) -> Value {
    let (route, arguments) = (endpoint.route, &endpoint.arguments);
    let problem = json!({"$ref": "#/components/responses/Problem"});
    let mut operation = json!({
        "operationId": route.name,
        "tags": [endpoint.section],
        "summary": arguments["description"],
        "x-audit-action": route.action,
        "responses": {"200": success(endpoint), "4XX": problem, "5XX": problem},
    });
    if endpoint.is_public {
        operation["security"] = json!([]);
    }
    if arguments["properties"].get("wait").is_some() {
        operation["responses"]["202"] = success(endpoint);
        operation["responses"]["202"]["description"] = "The work has not ended yet.".into();
    }
    let mut parameters = Vec::new();
    for (name, declared) in arguments["properties"].as_object().unwrap_or(&Map::new()) {
        let is_required =
            arguments["required"].as_array().is_some_and(|names| names.contains(&name.as_str().into()));
        let mut schema = without_null(declared.clone());
        if name == "limit" {
            (schema["minimum"], schema["maximum"]) = (1.into(), 1000.into());
        }
        let (name, place) = match place(route, name) {
            Place::Body if route.name == UploadFile::ROUTE.name => {
                operation["requestBody"] = json!({"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}});
                continue;
            }
            Place::Body => {
                operation["requestBody"] =
                    json!({"required": is_required, "content": {"application/json": {"schema": schema}}});
                continue;
            }
            Place::IdempotencyKey => ("Idempotency-Key", "header"),
            Place::Path => (name.as_str(), "path"),
            Place::Query => (name.as_str(), "query"),
        };
        let mut parameter = json!({"name": name, "in": place, "required": is_required, "schema": schema});
        if let Some(description) = declared.get("description") {
            parameter["description"] = description.clone();
        }
        parameters.push(parameter);
    }
    if endpoint.is_change() {
        parameters.push(json!({"name": "reason", "in": "query", "required": false, "schema": {"type": "string"}, "description": "Why, for the audit log."}));
    }
    operation["parameters"] = parameters.into();
    operation
}

fn success(endpoint: &Endpoint) -> Value {
    if endpoint.route.name == GetOutput::ROUTE.name {
        let count = |description: &str| json!({"description": description, "schema": {"type": "integer"}});
        let headers = json!({"Drover-Dropped-Bytes": count("How many bytes were dropped."), "Drover-Dropped-At": count("Where in the body they were.")});
        json!({"description": "The bytes.", "headers": headers, "content": {"application/octet-stream": {}}})
    } else if endpoint.route.name == ExportAudit::ROUTE.name {
        json!({"description": "The entries.", "content": {"application/x-ndjson": {}, "text/csv": {}}})
    } else if super::rest::is_raw(endpoint) {
        json!({"description": "The file.", "content": {"application/octet-stream": {}}})
    } else if endpoint.is_stream {
        json!({"description": "Server-sent events, each with JSON as its data.", "content": {"text/event-stream": {"x-data": endpoint.output}}})
    } else {
        json!({"description": "It is done.", "content": {"application/json": {"schema": endpoint.output}}})
    }
}
