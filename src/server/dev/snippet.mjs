import { createClient } from "@supabase/supabase-js";
import ws from "ws"; // needed before Node.js 22, and not in a browser

const url = "{url}";
const key = "{key}";

function enter(name) {
  const client = createClient(url, key, { realtime: { transport: ws } });
  const room = client.channel("lobby", { config: { presence: { key: name } } });
  room
    .on("broadcast", { event: "hello" }, ({ payload }) => console.log(name, "hears", payload))
    .on("presence", { event: "join" }, ({ key: other }) => {
      if (other === name) return;
      console.log(name, "sees", other);
      room.send({ type: "broadcast", event: "hello", payload: { from: name } });
    })
    .subscribe((status) => status === "SUBSCRIBED" && room.track({ online: true }));
}

enter("ann");
enter("bob");
setTimeout(() => process.exit(), 3000);
