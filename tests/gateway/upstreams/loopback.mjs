// server-everything listens on every address, and has no setting for that. Node loads this first.
import { Server } from "node:net";

const { listen } = Server.prototype;
Server.prototype.listen = function (port, callback) {
  return listen.call(this, port, "127.0.0.1", callback);
};
