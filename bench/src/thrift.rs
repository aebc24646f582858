//! A client of the public Thrift methods.

use drover_e2e::Fleet;
use drover_link::{Calls, JoinToken, Link, Options, tls};
use drover_schema::methods::Method;
use drover_schema::{Instruct, Wire};
use serde_json::{Value, json};
use thrift::protocol::{TFieldIdentifier, TInputProtocol, TOutputProtocol, TType};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;

/// Two arguments. The link begins the first field, and this the second.
pub struct Transit(String, Instruct);

impl Wire for Transit {
    const TYPE: TType = TType::String;

    fn read(_: &mut dyn TInputProtocol) -> thrift::Result<Self> {
        Err("it is only ever sent".into())
    }

    fn write(&self, output: &mut dyn TOutputProtocol) -> thrift::Result<()> {
        self.0.write(output)?;
        output.write_field_begin(&TFieldIdentifier::new("instruct", TType::Struct, 2))?;
        self.1.write(output)
    }
}

macro_rules! methods {
    ($($marker:ident $name:literal ($argument:ty);)*) => {$(
        pub struct $marker;

        impl Method for $marker {
            const NAME: &'static str = $name;
            type Argument = $argument;
            type Reply = String;
        }
    )*};
}

methods! {
    Login "login" (String);
    InstructionTransit "instructionTransit" (Transit);
    GetQueue "getQueue" (String);
    GetCron "getCron" (String);
}

pub struct Thrift {
    runtime: Runtime,
    link: Link,
    _calls: Calls,
}

impl Thrift {
    pub fn connect(fleet: &Fleet) -> Self {
        let JoinToken { address, ca, .. } = fleet.join_token(json!({})).parse().expect("a join token");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let (link, _calls) = runtime.block_on(async {
            let stream = TcpStream::connect(address).await.expect("the scheduler listens");
            stream.set_nodelay(true).expect("it is TCP");
            let stream = tls::connect(stream, ca, None).await.expect("a handshake");
            Link::start(stream, Options { max_frame_bytes: 64 << 20, ..Options::LOCAL })
        });
        // It returns nothing. If it has failed, so does the next call.
        let _ = runtime.block_on(link.call::<Login>(&fleet.token));
        Self { runtime, link, _calls }
    }

    pub fn call<M: Method<Reply = String>>(&self, argument: &M::Argument) -> Value {
        let reply = self.runtime.block_on(self.link.call::<M>(argument)).expect("the call succeeds");
        serde_json::from_str(&reply).expect("JSON")
    }

    pub fn run(&self, target: &str, command: &str) {
        let param = Some([("command".into(), command.into())].into());
        let instruct = Instruct { instruct: Some("shell".into()), param, ..Instruct::default() };
        assert_eq!(self.call::<InstructionTransit>(&Transit(target.into(), instruct))["state"], "succeeded");
    }
}
