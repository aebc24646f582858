//! The HTTP port's connections. Actix's own server would hand one over only after its TLS handshake,
//! and until then a flood of them could keep the rest out.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_http::HttpService;
use actix_server::Server;
use actix_service::{IntoServiceFactory, ServiceFactoryExt, fn_service, map_config};
use actix_web::dev::AppConfig;
use drover_link::tls::{self, Credentials};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Asset;
use crate::app::App;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const IDLE_TIME: Duration = Duration::from_secs(75);

trait Stream: AsyncRead + AsyncWrite + Unpin {
    fn socket(&self) -> &TcpStream;
}

impl Stream for TcpStream {
    fn socket(&self) -> &TcpStream {
        self
    }
}

impl Stream for TlsStream<TcpStream> {
    fn socket(&self) -> &TcpStream {
        self.get_ref().0
    }
}

type Connection = Box<dyn Stream>;

fn acceptor(Credentials { chain, key }: Credentials) -> Result<TlsAcceptor, rustls::Error> {
    let builder = rustls::ServerConfig::builder_with_provider(tls::provider());
    let mut config =
        builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

async fn greet(
    app: &App,
    acceptor: Option<&TlsAcceptor>,
    socket: TcpStream,
) -> io::Result<(Connection, Option<SocketAddr>)> {
    socket.set_nodelay(true)?;
    let peer = Some(socket.peer_addr()?);
    let Some(acceptor) = acceptor else { return Ok((Box::new(socket), peer)) };
    let _stranger = app.strangers.admit(&socket);
    Ok((Box::new(timeout(HANDSHAKE_TIME, acceptor.accept(socket)).await??), peer))
}

pub fn serve(
    app: App,
    listener: TcpListener,
    https: Option<Credentials>,
    dashboard: &'static [Asset],
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    let acceptor = https.map(acceptor).transpose()?;
    let worker = move || {
        let (routes, admitting) = (super::routes(app.clone(), dashboard).into_factory(), app.clone());
        let http = HttpService::build()
            .keep_alive(IDLE_TIME)
            .client_disconnect_timeout(Duration::from_secs(1))
            // Or a viewer that has gone would be noticed only at the next write.
            .h1_allow_half_closed(false)
            .on_connect_ext(move |connection: &Connection, data| {
                admitting.strangers.admit(connection.socket()).map(|stranger| data.insert(stranger));
            })
            .h1(map_config(routes.map_err(|error| error.error_response()), |()| AppConfig::default()));
        let shared = Rc::new((app.clone(), acceptor.clone()));
        let greeting = fn_service(move |socket: TcpStream| {
            let shared = shared.clone();
            async move { Ok(greet(&shared.0, shared.1.as_ref(), socket).await?) }
        });
        greeting.and_then(http)
    };
    let running = Server::build().disable_signals().listen("http", listener, worker)?.run();
    Ok(async { Ok(running.await?) })
}
