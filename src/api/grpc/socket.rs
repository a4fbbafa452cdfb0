//! A socket that holds its connection's permit, and shows it to each call.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tonic::transport::server::Connected;

use crate::connections::{Connection, Connections};

pub struct Socket(TcpStream, Arc<Connection>);

impl Socket {
    /// `None` when there are too many even to refuse.
    pub fn new(stream: TcpStream, all: &Arc<Connections>) -> Option<Self> {
        let connection = Arc::new(all.open(&stream));
        (connection.check().is_ok() || !all.is_overflowing()).then(|| Self(stream, connection))
    }

    fn stream(self: Pin<&mut Self>) -> Pin<&mut TcpStream> {
        Pin::new(&mut self.get_mut().0)
    }
}

impl Connected for Socket {
    type ConnectInfo = Arc<Connection>;

    fn connect_info(&self) -> Arc<Connection> {
        self.1.clone()
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, task: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Polled<()> {
        self.stream().poll_read(task, to)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        self.stream().poll_write(task, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Polled<usize> {
        self.stream().poll_write_vectored(task, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, task: &mut Context<'_>) -> Polled<()> {
        self.stream().poll_flush(task)
    }

    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context<'_>) -> Polled<()> {
        self.stream().poll_shutdown(task)
    }
}
