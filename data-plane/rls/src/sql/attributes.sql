-- The columns of relation $1, dropped ones too, that publication $2 may have carried.
select a.attname::text, a.attisdropped, a.attgenerated <> '', a.xmin::text::int8
from pg_attribute a
where a.attrelid = $1::int8::oid and a.attnum > 0 and not exists (
  -- As JSON, since Postgres 14 has no column lists.
  select from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
  where r.prrelid = a.attrelid and p.pubname = $2::text::name
    and a.attnum::text <> all (regexp_split_to_array(to_jsonb(r) ->> 'prattrs', '\D+'))
    and to_jsonb(r) ->> 'prattrs' is not null
)
order by a.attnum
