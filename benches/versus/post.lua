-- For wrk: a 1 KiB POST with a new idempotency key each time.
local head = "POST /orders HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    .. "content-length: 1024\r\nx-api-key: 0123456789abcdef0123456789abcdef\r\nidempotency-key: "
local tail = "\r\n\r\n" .. string.rep("x", 1024)
local sent = 0

function request()
    sent = sent + 1
    return head .. string.format("%032d", sent) .. tail
end
