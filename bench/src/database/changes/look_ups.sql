create schema baseline;
create table baseline.subscribers (claims text);

-- How many subscribers can select the row.
create function baseline.audience(id bigint) returns integer language plpgsql as $$
declare
  everyone text[] := array(select claims from baseline.subscribers);
  claims text;
  is_visible boolean;
  admitted integer := 0;
begin
  execute format('prepare look_up as select exists (select from public.items where id = %s)', id);
  foreach claims in array everyone loop
    perform set_config('role', 'authenticated', true),
            set_config('request.jwt.claims', claims, true);
    execute 'execute look_up' into is_visible;
    admitted := admitted + is_visible::integer;
  end loop;
  perform set_config('role', 'none', true);
  deallocate look_up;
  return admitted;
end $$
