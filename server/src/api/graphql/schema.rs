//! Builds the schema: a root field for each endpoint, a type for each of their types, and the links between them.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};

use async_graphql::ErrorExtensions;
use async_graphql::dataloader::{DataLoader, Loader};
use async_graphql::dynamic::{
    Enum, Field, FieldFuture, FieldValue, InputObject, InputValue, Object, ResolverContext, Scalar, Schema,
    Subscription, SubscriptionField, SubscriptionFieldFuture, Type, TypeRef,
};
use drover_model::jobs::{ListExecutions, ListJobs};
use drover_model::{Error, Result};
use futures_util::StreamExt;
use serde_json::Value;

use super::shapes::{
    DATE_TIME, DEFINITIONS, JSON, LONG, Member, Shape, description, members, object_name, to_json_object,
};
use crate::app::App;
use crate::caller::Caller;
use crate::service::lookups::{HostsById, JobsById};
use crate::service::{Answer, CATALOGUE, Endpoint};

/// Output is large, so counting fields does not bound an answer.
const MAX_TEXT_BYTES: usize = 64 << 20;

/// What the resolvers of one operation share.
pub struct Session {
    app: App,
    caller: Caller,
    jobs: DataLoader<ById>,
    hosts: DataLoader<ById>,
    /// So that the lookups of a page do not all load their output before any of it is counted.
    lookups: tokio::sync::Semaphore,
    loaded_bytes: AtomicUsize,
    sent_bytes: AtomicUsize,
}

impl Session {
    pub fn new(app: App, caller: Caller) -> Self {
        let loader = |endpoint| {
            DataLoader::new(ById(app.clone(), caller.clone(), endpoint), tokio::spawn).max_batch_size(100)
        };
        let (jobs, hosts) =
            (loader(CATALOGUE.endpoint::<JobsById>()), loader(CATALOGUE.endpoint::<HostsById>()));
        Self {
            app,
            caller,
            jobs,
            hosts,
            lookups: tokio::sync::Semaphore::new(4),
            loaded_bytes: 0.into(),
            sent_bytes: 0.into(),
        }
    }
}

fn spend(counter: &AtomicUsize, bytes: usize) -> Result<()> {
    if counter.fetch_add(bytes, Ordering::Relaxed) + bytes <= MAX_TEXT_BYTES {
        return Ok(());
    }
    Err(Error::too_large(format!(
        "the answer needs over {MAX_TEXT_BYTES} bytes of text; ask for less at once"
    )))
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(text_bytes).sum(),
        Value::Object(fields) => fields.values().map(text_bytes).sum(),
        _ => 0,
    }
}

/// Fetches the jobs or hosts that a page of executions or audit entries names, many in one call.
struct ById(App, Caller, &'static Endpoint);

impl Loader<String> for ById {
    type Value = Value;
    type Error = Error;

    async fn load(&self, ids: &[String]) -> Result<HashMap<String, Value>> {
        let found = self.2.call(self.0.clone(), self.1.clone(), Ok(ids.into())).await?.into_one();
        let Value::Array(found) = (*found).to_value() else { unreachable!("a lookup gives a list") };
        Ok(found.into_iter().map(|one| (one["id"].as_str().unwrap_or_default().into(), one)).collect())
    }
}

pub fn to_graphql_error(error: Error) -> async_graphql::Error {
    async_graphql::Error::new(error.message)
        .extend_with(|_, extensions| extensions.set("code", error.kind.as_str().to_uppercase()))
}

/// A failed field is null beside its error, so the mutations before it keep their results.
fn or_null<'a>(
    context: &ResolverContext,
    outcome: Result<Option<Value>>,
) -> async_graphql::Result<Option<FieldValue<'a>>> {
    let report = |error| {
        context.add_error(context.set_error_path(to_graphql_error(error).into_server_error(context.item.pos)))
    };
    Ok(outcome.map_err(report).ok().flatten().map(FieldValue::owned_any))
}

/// Calls the endpoint with the field's arguments, and with `fixed` if the field's parent gives one.
async fn call(
    context: &ResolverContext<'_>,
    endpoint: &'static Endpoint,
    fixed: Option<(&str, Value)>,
) -> Result<Answer> {
    let session = context.data_unchecked::<Session>();
    let mut arguments = to_json_object(&members(&endpoint.arguments), context.args.as_index_map());
    if let Some((name, value)) = fixed {
        arguments[name] = value;
    }
    let mut caller = session.caller.clone();
    caller.origin.reason = context.args.get("reason").and_then(|reason| reason.string().ok().map(Into::into));
    endpoint.call(session.app.clone(), caller, Ok(arguments)).await
}

async fn call_for_one(
    context: &ResolverContext<'_>,
    endpoint: &'static Endpoint,
    fixed: Option<(&str, Value)>,
) -> Result<Option<Value>> {
    let session = context.data_unchecked::<Session>();
    let _turn = session.lookups.acquire().await;
    spend(&session.loaded_bytes, 0)?;
    let Answer::One(output) = call(context, endpoint, fixed).await? else {
        unreachable!("streams are subscriptions")
    };
    let value = (*output).to_value();
    session.loaded_bytes.fetch_add(text_bytes(&value), Ordering::Relaxed);
    Ok(Some(value))
}

fn parent<'a>(context: &ResolverContext<'a>) -> &'a Value {
    context.parent_value.downcast_ref().expect("every object is JSON")
}

#[derive(Default)]
struct Builder {
    types: Vec<Type>,
    declared: BTreeSet<String>,
}

impl Builder {
    /// Declares the shape's type, and those that it uses, the first time that each is met.
    fn type_ref(&mut self, shape: &Shape, is_input: bool, is_required: bool) -> TypeRef {
        match shape {
            Shape::List(item) => _ = self.type_ref(item, is_input, true),
            Shape::Enum(name) if self.declared.insert(name.clone()) => {
                let words =
                    DEFINITIONS[name]["enum"].as_array().into_iter().flatten().filter_map(Value::as_str);
                self.types.push(
                    described(Enum::new(name), description(&DEFINITIONS[name]), Enum::description)
                        .items(words.map(str::to_uppercase))
                        .into(),
                );
            }
            Shape::Object(name) if self.declared.insert(object_name(name, is_input)) => {
                let declared = match name.strip_suffix("Page") {
                    _ if is_input => self.input_object(name),
                    Some(item) => self.connection(item),
                    None => self.object(name),
                };
                self.types.push(declared);
            }
            _ => {}
        }
        shape.type_ref(is_input, is_required)
    }

    fn input_value(&mut self, member: Member) -> InputValue {
        let input = InputValue::new(member.name, self.type_ref(&member.shape, true, member.is_required));
        described(input, member.description, InputValue::description)
    }

    fn input_object(&mut self, name: &str) -> Type {
        let object = described(
            InputObject::new(object_name(name, true)),
            description(&DEFINITIONS[name]),
            InputObject::description,
        );
        members(&DEFINITIONS[name])
            .into_iter()
            .fold(object, |object, member| object.field(self.input_value(member)))
            .into()
    }

    /// A field that reads one member of its parent.
    fn plain_field(&mut self, Member { json_name, name, shape, is_required, description }: Member) -> Field {
        let type_ref = self.type_ref(&shape, false, is_required);
        let field = Field::new(name, type_ref, move |context| {
            let value = &parent(&context)[&json_name];
            let is_counted = matches!(shape, Shape::Scalar(_))
                && context.query_env.operation.node.ty
                    != async_graphql::parser::types::OperationType::Subscription;
            match spend(
                &context.data_unchecked::<Session>().sent_bytes,
                if is_counted { text_bytes(value) } else { 0 },
            ) {
                Ok(()) => FieldFuture::Value(shape.to_graphql(value)),
                Err(error) => {
                    FieldFuture::new(async { Err::<Option<FieldValue>, _>(to_graphql_error(error)) })
                }
            }
        });
        described(field, description, Field::description)
    }

    fn object(&mut self, name: &str) -> Type {
        let mut object = described(Object::new(name), description(&DEFINITIONS[name]), Object::description);
        for member in members(&DEFINITIONS[name]) {
            object = match member.json_name.as_str() {
                "executions" => object.field(self.endpoint_field(
                    "executions",
                    CATALOGUE.endpoint::<ListExecutions>(),
                    Some(("id", "id")),
                )),
                "job_id" => object.field(self.plain_field(member)).field(self.job_field()),
                "host_id" => object.field(self.plain_field(member)).field(self.host_field()),
                _ => object.field(self.plain_field(member)),
            };
        }
        if name == "Host" {
            object = object.field(self.endpoint_field(
                "jobs",
                CATALOGUE.endpoint::<ListJobs>(),
                Some(("host", "name")),
            ));
        }
        object.into()
    }

    fn job_field(&mut self) -> Field {
        let field = Field::new("job", self.type_ref(&Shape::Object("Job".into()), false, false), |context| {
            FieldFuture::new(async move {
                let Some(id) = parent(&context)["job_id"].as_str() else { return Ok(None) };
                or_null(&context, context.data_unchecked::<Session>().jobs.load_one(id.to_owned()).await)
            })
        });
        field.description("Null once it has been pruned, or if you cannot see it.")
    }

    fn host_field(&mut self) -> Field {
        let field = Field::new(
            "hostDetails",
            self.type_ref(&Shape::Object("Host".into()), false, false),
            |context| {
                FieldFuture::new(async move {
                    let id = parent(&context)["host_id"].as_str().unwrap_or_default();
                    or_null(&context, context.data_unchecked::<Session>().hosts.load_one(id.to_owned()).await)
                })
            },
        );
        field.description("The host as it is now. Null once it has been removed.")
    }

    fn connection(&mut self, item: &str) -> Type {
        let (node, edge) = (Shape::Object(item.into()), format!("{item}Edge"));
        let itself = |name, type_ref| {
            Field::new(name, type_ref, |context| {
                FieldFuture::Value(Some(FieldValue::borrowed_any(parent(&context))))
            })
        };
        let list = |name, type_name: &str| {
            let shape = Shape::List(node.clone().into());
            Field::new(name, TypeRef::named_nn_list_nn(type_name), move |context| {
                FieldFuture::Value(shape.to_graphql(&parent(&context)["items"]))
            })
        };
        let edge_type = Object::new(&edge).field(itself("node", self.type_ref(&node, false, true)));
        self.types.push(edge_type.into());
        let connection =
            Object::new(format!("{item}Connection")).field(list("nodes", item)).field(list("edges", &edge));
        connection.field(itself("pageInfo", TypeRef::named_nn("PageInfo"))).into()
    }

    fn arguments(&mut self, endpoint: &Endpoint, except: Option<&str>) -> Vec<InputValue> {
        let declared = members(&endpoint.arguments)
            .into_iter()
            .filter(|member| Some(member.json_name.as_str()) != except);
        let reason = endpoint.is_change().then(|| {
            InputValue::new("reason", TypeRef::named(TypeRef::STRING)).description("Why, for the audit log.")
        });
        declared.map(|member| self.input_value(member)).chain(reason).collect()
    }

    /// `link` is an argument that the parent fills in, and the parent's member that it comes from.
    fn endpoint_field(
        &mut self,
        name: &str,
        endpoint: &'static Endpoint,
        link: Option<(&'static str, &'static str)>,
    ) -> Field {
        let field =
            Field::new(name, self.type_ref(&Shape::of(&endpoint.output), false, false), move |context| {
                FieldFuture::new(async move {
                    let fixed = link.map(|(argument, member)| (argument, parent(&context)[member].clone()));
                    or_null(&context, call_for_one(&context, endpoint, fixed).await)
                })
            });
        let field = described(field, description(&endpoint.arguments), Field::description);
        self.arguments(endpoint, link.map(|(argument, _)| argument)).into_iter().fold(field, Field::argument)
    }

    fn subscription_field(&mut self, endpoint: &'static Endpoint) -> SubscriptionField {
        let field = SubscriptionField::new(
            endpoint.route.name,
            self.type_ref(&Shape::of(&endpoint.output), false, false),
            move |context| {
                SubscriptionFieldFuture::new(async move {
                    let Answer::Many(items) =
                        call(&context, endpoint, None).await.map_err(to_graphql_error)?
                    else {
                        unreachable!("it is a stream")
                    };
                    Ok(items.map(|item| match (*item.map_err(to_graphql_error)?).to_value() {
                        Value::String(text) => Ok(FieldValue::value(text)),
                        object => Ok(FieldValue::owned_any(object)),
                    }))
                })
            },
        );
        let field = described(field, description(&endpoint.arguments), SubscriptionField::description);
        self.arguments(endpoint, None).into_iter().fold(field, SubscriptionField::argument)
    }
}

fn described<T>(item: T, description: Option<String>, describe: fn(T, String) -> T) -> T {
    description.into_iter().fold(item, describe)
}

fn page_info() -> Object {
    let field = |name, type_ref, read: fn(&Value) -> Option<async_graphql::Value>| {
        Field::new(name, type_ref, move |context| FieldFuture::from_value(read(&parent(&context)["next"])))
    };
    Object::new("PageInfo")
        .field(field("hasNextPage", TypeRef::named_nn(TypeRef::BOOLEAN), |next| {
            Some(next.is_string().into())
        }))
        .field(
            field("endCursor", TypeRef::named(TypeRef::STRING), |next| next.as_str().map(Into::into))
                .description("The `after` of the next page."),
        )
}

pub fn build() -> Schema {
    let mut builder = Builder::default();
    let (mut query, mut mutation, mut subscription) =
        (Object::new("Query"), Object::new("Mutation"), Subscription::new("Subscription"));
    for endpoint in &CATALOGUE.endpoints {
        if endpoint.is_stream {
            subscription = subscription.field(builder.subscription_field(endpoint));
        } else if endpoint.is_change() {
            mutation = mutation.field(builder.endpoint_field(endpoint.route.name, endpoint, None));
        } else {
            query = query.field(builder.endpoint_field(endpoint.route.name, endpoint, None));
        }
    }
    let scalars = [
        (LONG, "A whole number of up to 64 bits."),
        (DATE_TIME, "A time in RFC 3339."),
        (JSON, "Any JSON, as REST gives it."),
    ];
    let scalars = scalars.map(|(name, description)| Scalar::new(name).description(description).into());
    let roots = [query.into(), mutation.into(), subscription.into(), page_info().into()];
    let schema = Schema::build("Query", Some("Mutation"), Some("Subscription")).limit_directives(10);
    builder
        .types
        .into_iter()
        .chain(scalars)
        .chain(roots)
        .fold(schema, |schema, declared| schema.register(declared))
        .finish()
        .expect("the schema is sound")
}
