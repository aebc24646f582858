//! The HTTP port's connections. Actix's own server would show one only after its TLS handshake,
//! and until then a flood of them could keep the rest out.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_http::HttpService;
use actix_service::boxed::rc_service;
use actix_service::{IntoServiceFactory, Service, ServiceFactory, ServiceFactoryExt, map_config};
use actix_web::dev::AppConfig;
use anyhow::Context;
use drover_link::tls::{self, Credentials};
use futures_util::future::select_all;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::Asset;
use crate::app::App;
use crate::strangers::Stranger;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
const IDLE_TIME: Duration = Duration::from_secs(75);
/// For each worker. One that has been cut holds its file until a worker has seen that.
const WAITING_CONNECTIONS: usize = 8;

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

type Connection = Box<dyn Stream>;
type Arrival = (std::net::TcpStream, SocketAddr, Stranger);

fn acceptor(Credentials { chain, key }: Credentials) -> Result<TlsAcceptor, rustls::Error> {
    let builder = rustls::ServerConfig::builder_with_provider(tls::provider());
    let mut config =
        builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

async fn greet(acceptor: Option<TlsAcceptor>, socket: std::net::TcpStream) -> io::Result<Connection> {
    let socket = TcpStream::from_std(socket)?;
    socket.set_nodelay(true)?;
    let Some(acceptor) = acceptor else { return Ok(Box::new(socket)) };
    Ok(Box::new(timeout(HANDSHAKE_TIME, acceptor.accept(socket)).await??))
}

async fn work(
    app: App,
    acceptor: Option<TlsAcceptor>,
    dashboard: &'static [Asset],
    mut arrivals: mpsc::Receiver<Arrival>,
) {
    let routes = super::routes(app, dashboard).into_factory().map_err(|error| error.error_response());
    // Filled just before `call`, which makes the connection's data at once.
    let newest: Rc<Cell<Option<Stranger>>> = Rc::default();
    let taken = newest.clone();
    let http = HttpService::build()
        .keep_alive(IDLE_TIME)
        .client_disconnect_timeout(Duration::from_secs(1))
        // Or a viewer that has gone would be noticed only at the next write.
        .h1_allow_half_closed(false)
        .on_connect_ext(move |_: &Connection, data| _ = taken.take().map(|stranger| data.insert(stranger)))
        .h1(map_config(routes, |()| AppConfig::default()));
    let http = rc_service::<_, (Connection, Option<SocketAddr>)>(
        http.new_service(()).await.expect("the routes are sound"),
    );
    while let Some((socket, peer, stranger)) = arrivals.recv().await {
        let (http, newest, acceptor) = (http.clone(), newest.clone(), acceptor.clone());
        actix_web::rt::spawn(async move {
            let stream = greet(acceptor, socket).await?;
            poll_fn(|context| http.poll_ready(context)).await?;
            newest.set(Some(stranger));
            http.call((stream, Some(peer))).await
        });
        tokio::task::yield_now().await;
    }
}

pub fn serve(
    app: App,
    listener: TcpListener,
    https: Option<Credentials>,
    dashboard: &'static [Asset],
) -> anyhow::Result<impl Future<Output = anyhow::Result<()>>> {
    let acceptor = https.map(acceptor).transpose()?;
    let start_worker = |_| {
        let ((worker, arrivals), app, acceptor) =
            (mpsc::channel(WAITING_CONNECTIONS), app.clone(), acceptor.clone());
        let run = move || actix_web::rt::System::new().block_on(work(app, acceptor, dashboard, arrivals));
        std::thread::Builder::new().name("http".into()).spawn(run).map(|_| worker)
    };
    let mut workers =
        (0..std::thread::available_parallelism()?.get()).map(start_worker).collect::<io::Result<Vec<_>>>()?;
    Ok(async move {
        loop {
            let (socket, peer, stranger) = app.strangers.accept(&listener).await;
            let (Ok(socket), Some(stranger)) = (socket.into_std(), stranger) else { continue };
            // Each in its turn, but a busy one holds up no other.
            workers.rotate_left(1);
            let (room, ..) = select_all(workers.iter().map(|worker| Box::pin(worker.reserve()))).await;
            room.context("an HTTP worker has stopped")?.send((socket, peer, stranger));
        }
    })
}
