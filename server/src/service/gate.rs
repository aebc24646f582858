//! The one way in. REST and GraphQL are both made from these endpoints, so they cannot differ.

use std::any::Any;
use std::time::Instant;

use drover_model::names::{self, shorten};
use drover_model::{Error, Method, Operation, Result, Route};
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Map, Value};
use tokio::sync::mpsc;

use super::refusals;
use crate::app::App;
use crate::caller::Caller;
use crate::cluster::forward;

/// What an operation returned.
pub trait Output: Any + Send {
    fn to_json(&self) -> Vec<u8>;
    fn to_value(&self) -> Value;
}

impl<T: Serialize + Send + 'static> Output for T {
    fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("the API's types have text keys")
    }

    fn to_value(&self) -> Value {
        serde_json::to_value(self).expect("the API's types have text keys")
    }
}

pub enum Answer {
    One(Box<dyn Output>),
    Many(BoxStream<'static, Result<Box<dyn Output>>>),
}

impl Answer {
    pub fn into_one(self) -> Box<dyn Output> {
        match self {
            Self::One(output) => output,
            Self::Many(_) => unreachable!("the caller knows that this operation is no stream"),
        }
    }
}

/// Which scheduler of a cluster carries an operation out.
#[derive(Clone, Copy, PartialEq)]
pub enum Venue {
    Leader,
    /// The one that took the call.
    Anywhere,
    /// The same, and even while it cannot tell whether the caller's token has been revoked.
    Always,
}

/// The items of a stream, filled by a task that ends when this is dropped.
pub type Feed<T> = mpsc::Receiver<Result<T>>;

pub fn feed<T: Send + 'static, F>(fill: impl FnOnce(mpsc::Sender<Result<T>>) -> F) -> Feed<T>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(8);
    let filling = fill(sender.clone());
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            outcome = filling => if let Err(error) = outcome {
                let _ = sender.send(Err(error)).await;
            },
        }
    });
    receiver
}

type Handler = Box<dyn Fn(App, Caller, &Value) -> BoxFuture<'static, Result<Answer>> + Send + Sync>;

pub struct Endpoint {
    pub route: Route,
    pub section: &'static str,
    pub is_public: bool,
    pub is_stream: bool,
    pub venue: Venue,
    /// From JSON.
    pub read_output: fn(&[u8]) -> Result<Box<dyn Output>>,
    /// JSON Schemas, which refer to the catalogue's definitions.
    pub arguments: Value,
    pub output: Value,
    handler: Handler,
}

pub struct Catalogue {
    pub endpoints: Vec<Endpoint>,
    /// Those that have no route or field of their own.
    unlisted: Vec<Endpoint>,
    generator: Mutex<SchemaGenerator>,
    section: &'static str,
}

impl Default for Catalogue {
    fn default() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into())
            // A set takes an item twice without complaint.
            .with_transform(RecursiveTransform(|schema: &mut Schema| _ = schema.remove("uniqueItems")));
        Self {
            endpoints: Vec::new(),
            unlisted: Vec::new(),
            generator: settings.into_generator().into(),
            section: "",
        }
    }
}

impl Catalogue {
    pub fn section(&mut self, name: &'static str) -> &mut Self {
        self.section = name;
        self
    }

    pub fn call<O: Operation, F>(&mut self, function: fn(App, Caller, O) -> F) -> &mut Self
    where
        F: Future<Output = Result<O::Output>> + Send + 'static,
    {
        self.add(false, function, |output| Answer::One(Box::new(output)))
    }

    pub fn public<O: Operation, F>(&mut self, function: fn(App, Caller, O) -> F) -> &mut Self
    where
        F: Future<Output = Result<O::Output>> + Send + 'static,
    {
        self.call(function).endpoints.last_mut().expect("just added").is_public = true;
        self
    }

    pub fn unlisted<O: Operation, F>(&mut self, function: fn(App, Caller, O) -> F) -> &mut Self
    where
        F: Future<Output = Result<O::Output>> + Send + 'static,
    {
        let endpoint = self.call(function).endpoints.pop();
        self.unlisted.extend(endpoint);
        self
    }

    /// For the one just added.
    pub fn at(&mut self, venue: Venue) -> &mut Self {
        self.endpoints.last_mut().expect("just added").venue = venue;
        self
    }

    pub fn stream<O: Operation, F>(&mut self, function: fn(App, Caller, O) -> F) -> &mut Self
    where
        F: Future<Output = Result<Feed<O::Output>>> + Send + 'static,
    {
        self.add(true, function, |mut feed| {
            let items = futures_util::stream::poll_fn(move |context| feed.poll_recv(context));
            Answer::Many(items.map(|item| item.map(|item| Box::new(item) as Box<dyn Output>)).boxed())
        })
    }

    fn add<O: Operation, T: 'static, F>(
        &mut self,
        is_stream: bool,
        function: fn(App, Caller, O) -> F,
        answer: fn(T) -> Answer,
    ) -> &mut Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let handler: Handler =
            Box::new(move |app, caller, arguments| {
                match serde_path_to_error::deserialize::<_, O>(arguments) {
                    Ok(operation) => {
                        function(app, caller, operation).map(move |outcome| outcome.map(answer)).boxed()
                    }
                    Err(error) => std::future::ready(Err(Error::invalid(shorten(
                        &error.to_string().replacen("input.", "", 1),
                        500,
                    ))))
                    .boxed(),
                }
            });
        let (arguments, output) =
            (O::json_schema(self.generator.get_mut()).into(), self.schema_of::<O::Output>());
        self.endpoints.push(Endpoint {
            route: O::ROUTE,
            section: self.section,
            is_public: false,
            is_stream,
            venue: Venue::Leader,
            read_output: |json| match serde_json::from_slice::<O::Output>(json) {
                Ok(output) => Ok(Box::new(output)),
                Err(error) => Err(Error::internal(format!("the leader's answer cannot be read: {error}"))),
            },
            arguments,
            output,
            handler,
        });
        self
    }

    pub fn schema_of<T: JsonSchema>(&self) -> Value {
        self.generator.lock().subschema_for::<T>().into()
    }

    pub fn definitions(&self) -> Map<String, Value> {
        self.generator.lock().clone().take_definitions(true)
    }

    pub fn endpoint<O: Operation>(&self) -> &Endpoint {
        self.named(O::ROUTE.name).expect("it is in the catalogue")
    }

    pub fn named(&self, name: &str) -> Option<&Endpoint> {
        self.endpoints.iter().chain(&self.unlisted).find(|endpoint| endpoint.route.name == name)
    }
}

impl Endpoint {
    pub fn is_change(&self) -> bool {
        self.route.method != Method::Get
    }

    pub fn takes(&self, argument: &str) -> bool {
        self.arguments["properties"].get(argument).is_some()
    }

    /// `arguments` is an error if the interface could not even read them, which is a refusal too.
    pub async fn call(&'static self, app: App, caller: Caller, arguments: Result<Value>) -> Result<Answer> {
        let began = Instant::now();
        let calling = async move {
            let outcome = match &arguments {
                Ok(arguments) => forward::call(&app, self, &caller, arguments).await,
                Err(error) => Err(error.clone()),
            };
            if let Err(error) = &outcome {
                refusals::note(&app, self, &caller, arguments.unwrap_or_default(), error).await;
            }
            let label = outcome.as_ref().map_or_else(|error| error.kind.as_str(), |_| "ok");
            app.metrics
                .request_seconds
                .with_label_values(&[self.route.name, label])
                .observe(began.elapsed().as_secs_f64());
            outcome
        };
        if !self.is_change() {
            return calling.await;
        }
        // A change goes on to its end if the client hangs up, or memory and the database could disagree.
        tokio::spawn(calling)
            .await
            .unwrap_or_else(|_| Err(Error::internal("the request failed; the scheduler's log says why")))
    }

    pub async fn run(&self, app: &App, caller: &Caller, arguments: &Value) -> Result<Answer> {
        // Its body may have taken long to arrive, or its connection may be old.
        let caller = if self.is_public { caller.clone() } else { caller.refreshed(&app.directory())? };
        names::text("the reason", caller.origin.reason.as_deref())?;
        (self.handler)(app.clone(), caller, arguments).await
    }
}
