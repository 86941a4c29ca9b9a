-- After reached.sql: what the answers of those policies rest on.
, classes as materialized (
  select c.oid, c.xmin, c.relkind, c.relnamespace, is_start
  from reached, lateral (select xmin, * from pg_class where oid = reached.id offset 0) c
  where reached.class = 'pg_class'::regclass
),
-- The checks of private channels write to the schema realtime, and would set each other off.
tables (oid) as (
  select oid from classes
  where not is_start and relkind in ('r', 'p', 'm') and relnamespace is distinct from to_regnamespace('realtime')
  union
  select inhrelid from tables join pg_inherits on inhparent = tables.oid
),
functions as materialized (
  select f.oid, f.xmin, f.prosrc, f.prosqlbody, f.proargdefaults, f.provolatile, (select lanname from pg_language where oid = f.prolang)
  from reached, lateral (select xmin, * from pg_proc where oid = reached.id offset 0) f
  where reached.class = 'pg_proc'::regclass
),
policies as materialized (select p.oid, p.xmin, p.polrelid, p.polqual, p.polwithcheck from classes join pg_policy p on p.polrelid = classes.oid),
views as materialized (select r.oid, r.xmin, r.ev_action from classes join pg_rewrite r on r.ev_class = classes.oid),
trees (tree) as (
  select concat(polqual::text, polwithcheck::text) from policies
  union all select ev_action::text from views
  union all select concat(prosqlbody::text, proargdefaults::text) from functions
),
clocks (name) as (
  select unnest('{now,clock_timestamp,statement_timestamp,transaction_timestamp,timeofday,age,random}'::name[])
),
opaque (is_opaque) as (
  select exists (
    select from functions
    where case when lanname in ('sql', 'plpgsql') then prosrc ~* '\mexecute\M|[^\x01-\x2f\x3a-\x40]""[^\x01-\x2f\x3a-\x40\x5d\x7d]|\mu&"' else provolatile <> 'i' end
  )
),
words (words) as materialized (
  select regexp_split_to_array(lower(prosrc), '[\x01-\x23\x25-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\x7f]+') || string_to_array(prosrc, '"') from functions
),
read_columns as materialized (
  select a.attname, a.attgenerated from tables join pg_attribute a on a.attrelid = tables.oid
  where a.attnum > 0 and (
    exists (select from words where a.attname::text = any(words))
    or exists (
      select from pg_depend d
      where (d.refclassid, d.refobjid, d.refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)
        and d.objid in (select oid from policies union all select oid from views union all select oid from functions)
    )
  )
)
select
  array(select oid::int8 from tables order by 1) as tables,
  -- The stream does not show that a generated column has changed.
  case when not is_opaque and not exists (select from read_columns where attgenerated <> '')
    then array(select distinct attname::text from read_columns)
  end as columns,
  concat_ws(
    ' ',
    (select sum(xmin::text::int8) from classes),
    (select sum(a.xmin::text::int8) from classes join pg_attribute a on a.attrelid = classes.oid),
    (select sum(n.xmin::text::int8) from classes join pg_namespace n on n.oid = relnamespace),
    (select sum(xmin::text::int8) from policies),
    (select sum(xmin::text::int8) from views),
    (select sum(xmin::text::int8) from functions),
    (select sum(xmin::text::int8) from pg_auth_members),
    (select sum(oid::int8 * (1 + 2 * rolbypassrls::int + 4 * rolinherit::int + 8 * rolsuper::int)) from pg_roles),
    (select sum(pg_stat_get_tuples_inserted(oid) + pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid)) from tables)
  ) as version,
  is_opaque
    or not current_setting('track_counts')::boolean
    -- Before 15, a connection that goes idle can keep its counts to itself.
    or current_setting('server_version_num')::int < 150000 and exists (select from tables)
    or exists (select from classes where relkind = 'f')
    or exists (select from functions, clocks where prosrc ~* ('\m' || name || '\s*\('))
    or exists (select from functions where prosrc ~* '\m(current_date|(current_|local)time(stamp)?)\M')
    -- The first nine of these are current_date and its kind.
    or exists (select from trees where tree ~ '\{SQLVALUEFUNCTION :op [0-8] ')
    or exists (select from trees, clocks join pg_proc f on f.proname = name where strpos(tree, ':funcid ' || f.oid || ' ') > 0)
    as may_drift,
  extract(epoch from now())::float8 as now
from opaque
