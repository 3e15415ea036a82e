// Shows push messages. A notification only opens a page: it has no button, and approves nothing.
// There is no fetch handler, so pages are never served from a cache.

self.addEventListener("install", () => self.skipWaiting());

self.addEventListener("push", (event) => {
  const { title, body, path, tag } = event.data.json();
  const replacing = tag ? { tag, renotify: true } : {};
  event.waitUntil(self.registration.showNotification(title, { body, data: path, ...replacing }));
});

self.addEventListener("notificationclick", (event) => {
  event.notification.close();
  event.waitUntil(self.clients.openWindow(self.location.origin + event.notification.data));
});
