-- Null unless the select policies of the table $1 call a function of the app's. Else the columns that
-- may hold users' ids, likeliest first, in the tables that they read. Postgres records no dependencies
-- for most function bodies, so every word of one counts as a name.
with recursive used (class, id) as (
  select refclassid, refobjid
  from pg_policy p join pg_depend on classid = 'pg_policy'::regclass and objid = p.oid
  where polrelid = $1::int8::oid and polcmd in ('r', '*')
  union
  select named.* from used
  join pg_proc f on used.class = 'pg_proc'::regclass and f.oid = used.id and f.probin is null
  cross join regexp_split_to_table(concat(f.prosrc, ' ', lower(f.prosrc), ' ', pg_get_function_sqlbody(f.oid)), '[^\w$]+') word
  cross join lateral (
    select 'pg_proc'::regclass::oid, oid from pg_proc where proname = word::name and oid >= 16384
    union all
    select 'pg_class'::regclass::oid, oid from pg_class where relname = word::name and oid >= 16384
  ) named
)
select case when exists (
  select from used join pg_proc f on class = 'pg_proc'::regclass and f.oid = id
  where f.oid >= 16384 and f.probin is null and f.pronamespace::regnamespace::text <> 'auth'
) then array(
  select format('%I::text from %s.%I', attname, c.relnamespace::regnamespace, c.relname)
  from used
  join pg_class c on class = 'pg_class'::regclass and c.oid = id and c.relkind in ('r', 'p')
  join pg_attribute on attrelid = c.oid and attnum > 0 and not attisdropped
  where atttypid in ('uuid'::regtype, 'text'::regtype, 'varchar'::regtype)
    and has_schema_privilege(c.relnamespace, 'usage') and has_column_privilege(c.oid, attnum, 'select')
  order by attname !~* 'user|member|owner|author|profile|account|uid|sub', atttypid <> 'uuid'::regtype,
    c.oid = $1::int8::oid, c.oid, attnum
  limit $2
) end
