-- An app's policies: a user may do on a topic what their rows in `permissions` say.

create table permissions (user_id uuid, topic text, permission text);

create function is_permitted(action text, extension text) returns boolean language sql as $$
  select exists (
    select from public.permissions
    where user_id = auth.uid()
      and topic = realtime.topic()
      and permission = action || ' ' || extension
  )
$$;

create policy reading on realtime.messages for select to authenticated
  using (is_permitted('read', extension));

create policy writing on realtime.messages for insert to authenticated
  with check (is_permitted('write', extension));
