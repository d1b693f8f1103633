//! Receives the packets that a rule logs to a group.

use crate::{
    netfilter,
    socket::{Result, Socket, text},
};

pub struct LoggedPacket<'a> {
    /// The device that it came in by. None for one that the node made.
    pub device: Option<u32>,
    /// The text that the rule gave, if any.
    pub prefix: String,
    /// From its IP header on.
    pub bytes: &'a [u8],
}

pub struct PacketLog(Socket);

impl PacketLog {
    /// Each packet is cut to `length` bytes, and sent at once.
    pub fn open(group: u16, length: u32) -> Result<Self> {
        let mode = [length.to_be_bytes().as_slice(), &[libc::NFULNL_COPY_PACKET as u8, 0]].concat();
        let settings = netfilter::nest(&[
            (libc::NFULA_CFG_CMD as u16, &[libc::NFULNL_CFG_CMD_BIND as u8]),
            (libc::NFULA_CFG_MODE as u16, &mode),
            (libc::NFULA_CFG_QTHRESH as u16, &1_u32.to_be_bytes()),
        ]);
        let (mut socket, body) = (netfilter::open()?, [[0, 0].as_slice(), &group.to_be_bytes(), &settings].concat());
        socket.request(netfilter::kind(libc::NFNL_SUBSYS_ULOG, libc::NFULNL_MSG_CONFIG), 0, &body, |_| Some(()))?;
        Ok(Self(socket))
    }

    pub fn wait(&mut self) -> Result<impl Iterator<Item = LoggedPacket<'_>>> {
        Ok(self.0.receive()?.filter_map(|message| {
            let device = netfilter::number(message, libc::NFULA_IFINDEX_INDEV as u16);
            let prefix = netfilter::value(message, libc::NFULA_PREFIX as u16).map(text).unwrap_or_default();
            Some(LoggedPacket { device, prefix, bytes: netfilter::value(message, libc::NFULA_PAYLOAD as u16)? })
        }))
    }
}
